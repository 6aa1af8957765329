"""An actor's parameters, and the templates and callables that read them from a message."""

import inspect
import re
from collections.abc import Callable
from functools import cached_property
from inspect import Parameter
from typing import Any, NamedTuple, TypeVar

from dramatiq import GenericActor, MessageProxy

from . import values
from .errors import ConfigurationError
from .keys import UnusableKey, canonical, fields_of, filled

T = TypeVar("T")

Reader = Callable[[MessageProxy], T]


class Parameters:
    #: What has the arguments, for errors.
    source = "message"

    def __init__(self, actor_name: str, function: Callable[..., Any]) -> None:
        self.owner = f"actor {actor_name!r}"
        function = inspect.unwrap(function)
        self._function = function.perform if isinstance(function, GenericActor) else function

    @cached_property
    def declared(self) -> dict[str, Parameter]:
        return dict(inspect.signature(self._function).parameters)

    def _takes(self, name: str) -> bool:
        return name in self.declared or any(p.kind is Parameter.VAR_KEYWORD for p in self.declared.values())

    def reader(self, name: str, default: Any = Parameter.empty) -> Reader[Any]:
        """Reads one argument, however it was passed."""
        parameter = self.declared.get(name)
        if parameter is None and name == "message":
            return lambda message: message
        if not self._takes(name):
            known = ", ".join(self.declared) or "none"
            raise ValueError(
                f"the actor has no parameter {name!r}.{values.suggestion(name, self.declared)} "
                f"Its parameters are: {known}."
            )
        position = None
        if parameter is not None:
            index = list(self.declared).index(name)
            if parameter.kind is Parameter.VAR_POSITIONAL:
                return lambda message: message.args[index:]
            if parameter.kind is Parameter.VAR_KEYWORD:
                return lambda message: {k: v for k, v in message.kwargs.items() if k not in self.declared}
            position = None if parameter.kind is Parameter.KEYWORD_ONLY else index
            default = parameter.default

        def read(message: MessageProxy) -> Any:
            if position is not None and position < len(args := message.args):
                return args[position]
            value = message.kwargs.get(name, default)
            if value is Parameter.empty:
                raise TypeError(f"The message for {self.owner} has no argument {name!r}.")
            return value

        return read

    def bind(self, function: Callable[..., T]) -> Reader[T]:
        """Calls ``function`` with the arguments that it asks for by name."""
        values.ordinary_function(function)
        named: dict[str, Reader[Any]] = {}
        wants_all = False
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is Parameter.VAR_KEYWORD:
                wants_all = True
            elif parameter.kind is Parameter.POSITIONAL_ONLY:
                raise ValueError("a callable gets its arguments by name, as in 'lambda shop: ...'.")
            elif parameter.kind is Parameter.VAR_POSITIONAL:
                continue
            elif parameter.default is Parameter.empty or name == "message" or self._takes(name):
                named[name] = self.reader(name, parameter.default)
        if not wants_all:
            return lambda message: function(**{name: read(message) for name, read in named.items()})
        for name, parameter in self.declared.items():
            if parameter.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL):
                named[name] = self.reader(name)
        return lambda message: function(**message.kwargs | {name: read(message) for name, read in named.items()})

    def bind_checked(self, function: Callable[..., Any], parse: Callable[[Any], T], where: str) -> Reader[T]:
        """Also parses each answer. ``where`` names the answer in an error."""
        call = self.bind(function)
        return lambda message: checked(parse, call(message), where, message)

    def key(self, key: str | Callable[..., Any]) -> Reader[str | None]:
        """Gives a key's text for a message, or ``None`` if its callable returns that."""
        if callable(key):
            call = self.bind(key)
            return lambda message: self.key_text(call(message))
        names = {re.split(r"[.\[]", field)[0] for field in fields_of(key)}
        if any(not name or name.isdigit() for name in names):
            raise ValueError("name the parameter in each field, as in '{order_id}'.")
        readers = [(name, self.reader(name)) for name in names]

        def render(message: MessageProxy) -> str:
            arguments = {name: read(message) for name, read in readers}
            try:
                return filled(key, arguments)
            except (LookupError, AttributeError, TypeError, ValueError) as error:
                raise ConfigurationError(
                    f"The key {values.shown(key)} of {self.owner} does not fit this "
                    f"{self.source}'s arguments: {error!r}"
                ) from None

        return render

    def key_text(self, value: object) -> str | None:
        try:
            return None if value is None else str(canonical(value))
        except UnusableKey as error:
            raise ConfigurationError(f"A key of {self.owner} returned {error}") from None


class Call(NamedTuple):
    """Stands for a message, with what a caller gave to ``Limiter.by``."""

    kwargs: dict[str, Any]
    args: tuple[()] = ()


class CallParameters(Parameters):
    """A caller declares no parameters, so a missing one is found only at the call."""

    source = "call"

    def __init__(self, limiter: str) -> None:
        self.owner, self.declared = f"limiter {limiter!r}", {}

    def _takes(self, name: str) -> bool:
        return True

    def reader(self, name: str, default: Any = Parameter.empty) -> Reader[Any]:
        def read(call: MessageProxy) -> Any:
            value = call.kwargs.get(name, default)
            if value is Parameter.empty:
                given = f" It was given: {', '.join(call.kwargs)}." if call.kwargs else ""
                raise ConfigurationError(f"The {self.owner} reads {name!r}. Add .by({name}=...).{given}")
            return value

        return read


def checked(parse: Callable[[Any], T], value: object, where: str, message: MessageProxy) -> T:
    """Parse what a callable returned. If that is one of the message's arguments, the error does not show it."""
    try:
        return values.explained(parse, value, where)
    except ConfigurationError:
        if values.is_number(value) or repr(value) not in repr((message.args, message.kwargs)):
            raise
    raise ConfigurationError(f"{where} is an argument of the message, and not a value that the option takes.")
