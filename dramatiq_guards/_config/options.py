"""One actor's options: the message's over the actor's over the broker's settings."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from dramatiq import Actor

from . import values
from .errors import ConfigurationError
from .keys import spells_per_message
from .message_options import decoded
from .parameters import Parameters, Reader, checked
from .schema import MESSAGE_OPTIONS, OPTIONS
from .settings import Setting, Settings

T = TypeVar("T")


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
            if (main := OPTIONS[name].needs) and main not in actor.options and not self.is_on(main):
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
        if setting.value is None and (other := OPTIONS[name].implied_by) and self.is_on(other):
            return Setting(True, other)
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
        call = self.compiled(name, self.parameters.bind)
        where = f"What the {name} of actor {self.actor.actor_name!r} returned"
        return lambda message: checked(parse, call(message), where, message)
