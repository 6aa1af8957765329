"""Which value applies: the message's, over the actor's, over the guards' keywords, the environment and the default.

``Settings`` has a broker's values, and ``Options`` has one actor's on top of those.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dramatiq import Actor

from . import values
from .errors import ConfigurationError
from .keys import PER_MESSAGE, spells_per_message
from .limits import LimiterName, check_costs_fit, rates
from .message_options import decoded
from .parameters import Parameters, Reader
from .schema import FIELDS, MESSAGE_OPTIONS, OPTIONS

T = TypeVar("T")

VARIABLE_PREFIX = "DRAMATIQ_GUARDS_"
LIMIT_PREFIX = VARIABLE_PREFIX + "LIMIT_"
VARIABLES = {
    VARIABLE_PREFIX + ("REDIS_URL" if name == "url" else name.upper()): name
    for name, field in FIELDS.items()
    if field.from_text
}


class Setting(NamedTuple):
    value: Any
    source: str


def _parse(name: str, value: Any, where: str) -> Any:
    if name not in ("url", "client"):
        return values.explained(FIELDS[name].parse, value, where)
    try:
        return FIELDS[name].parse(value)
    except ValueError as error:
        # The value may hold a password.
        raise ConfigurationError(f"{where} is not usable: {error}") from None


def read_keywords(keywords: Mapping[str, Any], owner: str) -> dict[str, Any]:
    for name in keywords:
        if name not in FIELDS:
            raise ConfigurationError(f"{owner} has no keyword {name!r}.{values.suggestion(name, FIELDS)}")
    return {
        name: _parse(name, value, f"The keyword {name} of {owner}")
        for name, value in keywords.items()
        if value is not None
    }


class Environment:
    """The ``DRAMATIQ_GUARDS_*`` variables, in any letter case. An empty one is not set."""

    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}
        self.limits: dict[LimiterName, Setting] = {}
        self.unknown: list[str] = []
        seen: dict[str, str] = {}
        for variable, text in os.environ.items():
            name, text = variable.upper(), text.strip()
            if not name.startswith(VARIABLE_PREFIX) or not text:
                continue
            if seen.setdefault(name, text) != text:
                raise ConfigurationError(f"{name} is set twice, in different letter case. Remove one.")
            if name in VARIABLES:
                option = VARIABLES[name]
                self.settings[option] = Setting(_parse(option, _from_text(option, text, variable), variable), variable)
            elif name.startswith(LIMIT_PREFIX):
                values.explained(rates, text, variable)
                limiter = LimiterName.of(name.removeprefix(LIMIT_PREFIX))
                if (first := self.limits.setdefault(limiter, Setting(text, variable))).value != text:
                    raise ConfigurationError(f"{first.source} and {variable} set the same limiter. Remove one.")
            else:
                self.unknown.append(variable)


def _from_text(option: str, text: str, variable: str) -> Any:
    """A key is any text in code, but a variable has no other way to spell a constant."""
    word = text.lower()
    if option in ("overlap_key", "unique_key") and word in values.FLAGS:
        return values.FLAGS[word]
    if option == "exception_key" and spells_per_message(text):
        return PER_MESSAGE
    if option.endswith("_key") and word in (*values.FLAGS, "none", "null"):
        raise ConfigurationError(f"{variable} is {text!r}, which would be a key's name. For no key, leave it empty.")
    return text


def _agree(given: dict[Any, Any], name: str, value: Any, what: str) -> None:
    """Add a value to ``given``, unless another guard has given a different one."""
    if given.setdefault(name, value) != value and repr(given[name]) != repr(value):
        raise ConfigurationError(f"Two guards of one broker disagree on {what}. Give it once.")


class Settings:
    def __init__(self, keywords: Iterable[Mapping[str, Any]], environment: Environment) -> None:
        #: Set by ``GuardTester``. They beat all other sources.
        self.overrides: dict[str, Any] = {}
        self.limit_variables = environment.limits
        self.limiters: dict[LimiterName, Any] = {}
        self.listeners: list[Any] = []
        given: dict[str, Any] = {}
        for each in keywords:
            for name, value in each.items():
                if name == "limiters":
                    for limiter, limits in value.items():
                        _agree(self.limiters, limiter, limits, f"the limiter {limiter!r}")
                elif name == "on_event":
                    self.listeners += [] if value in self.listeners else [value]
                else:
                    _agree(given, name, value, name)
        # A limiter that has a variable is checked once it is retuned.
        for limiter in self.limiters.keys() - self.limit_variables.keys():
            values.explained(check_costs_fit, self.limiters[limiter], f"Limiter {limiter!r}")
        if "url" in given and "client" in given:
            raise ConfigurationError("A broker has one store. Give the guards a url or a client, not both.")
        self._chosen = environment.settings | {name: Setting(value, "keyword") for name, value in given.items()}

    def lookup(self, name: str) -> Setting:
        if name in self.overrides:
            return Setting(self.overrides[name], "test")
        return self._chosen.get(name) or Setting(FIELDS[name].default, "default")

    def __getitem__(self, name: str) -> Any:
        return self.lookup(name).value


class Options:
    def __init__(
        self, actor: Actor[..., Any], parameters: Parameters, settings: Settings, message: Mapping[str, Any]
    ) -> None:
        self.actor, self.parameters, self.settings = actor, parameters, settings
        self.given: dict[str, Setting] = {}
        for name in OPTIONS.keys() & actor.options.keys():
            self._give(name, actor.options[name], "actor")
        for name in MESSAGE_OPTIONS & message.keys():
            where = f"The option {name} of a message for actor {actor.actor_name!r}"
            self._give(name, values.explained(partial(decoded, name), message[name], where), "message")
        for name in self.given:
            # An option that is present but off, as from a setting, excuses its details.
            if (main := OPTIONS[name].requires) and main not in actor.options and not self.is_on(main):
                raise ConfigurationError(
                    f"Actor {actor.actor_name!r} has {name}={values.shown(self[name])}, which does "
                    f"nothing without {main}. Add {main}, or remove {name}."
                )

    def _give(self, name: str, value: Any, source: str) -> None:
        if value is not None:
            self.given[name] = Setting(values.explained(OPTIONS[name].parse, value, self.where(name)), source)

    def where(self, name: str) -> str:
        return f"The option {name} of actor {self.actor.actor_name!r}"

    def lookup(self, name: str) -> Setting:
        given = self.given.get(name)
        if name == "exception_threshold":
            # The setting says what True means. It gives no actor a circuit that did not ask for one.
            if given and given.value is True:
                default = self.settings.lookup(name)
                return Setting(OPTIONS[name].default, "default") if default.value is True else default
            return given or Setting(None, "default")
        setting = given or self.settings.lookup(name)
        if name == "unique_key" and setting.value is None and self.is_on("debounce"):
            return Setting(True, "debounce")
        return setting

    def __getitem__(self, name: str) -> Any:
        return self.lookup(name).value

    def is_on(self, name: str) -> bool:
        return bool(self[name])

    def compiled(self, name: str, compile: Callable[[Any], T]) -> T:
        """Check an option against the actor's parameters."""
        value = self[name]
        as_written = self.actor.options[name] if self.lookup(name).source == "actor" else value
        return values.explained(lambda _: compile(value), as_written, self.where(name))

    def key(self, name: str, key: str | Callable[..., Any]) -> Reader[str | None]:
        """Reads a key that the option ``name`` has."""
        if isinstance(key, str) and self.lookup(name).source != "message":
            if key in self.parameters.declared:
                raise ValueError(
                    f"the key {key!r} is also a parameter. Write '{{{key}}}' for a key from each message, "
                    "or choose another name for one key for all."
                )
            if name == "exception_key" and spells_per_message(key):
                raise ValueError("that text would name one circuit for all. Import PER_MESSAGE from dramatiq_guards.")
        return self.parameters.key(key)

    def reader(self, name: str, parse: Callable[[Any], T]) -> Reader[T]:
        """An option's value for a message. A callable's answer is checked each time."""
        value = self[name]
        if not callable(value):
            return lambda message: value
        where = f"What the {name} of actor {self.actor.actor_name!r} returned"
        return self.compiled(name, lambda function: self.parameters.bind_checked(function, parse, where))
