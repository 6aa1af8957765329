"""Keys: the templates and callables that users give, and the text that the store, logs and operators see."""

import hashlib
import re
import string
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from . import values

LONGEST_PLAIN_KEY = 120
UUID_TEXT = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}", re.IGNORECASE)


class KeyWord(Enum):
    PER_MESSAGE = "PER_MESSAGE"

    def __repr__(self) -> str:
        return self.name


#: As ``exception_key``: one circuit for each message.
PER_MESSAGE = KeyWord.PER_MESSAGE

Key = str | int | UUID | Enum | Callable[..., Any]


def spells_per_message(text: str) -> bool:
    return re.fullmatch(r"\s*per[-_ ]message\s*", text, re.IGNORECASE) is not None


def literal(value: object) -> str:
    """The template that gives exactly this value."""
    return str(values.plain(value)).replace("{", "{{").replace("}", "}}")


def key_option(value: Any) -> str | Callable[..., Any]:
    if callable(value):
        return value  # type: ignore[no-any-return]
    value = values.plain(value)
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise ValueError("use a template such as '{order_id}', or a callable.")
    return str(value)


def named_key(value: Any) -> str | Callable[..., Any]:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty. Use a template such as '{order_id}', or leave the option out.")
    return key_option(value)


class UnusableKey(ValueError):
    """A value whose text would not name the same thing for every message."""


def canonical(value: Any, written: Callable[[Any], str] = str) -> Any:
    """The value in a form that gives equal values the same text, in every process.

    ``written`` is how it will become text: by ``str``, or inside a collection by ``repr``.
    """
    kind = type(value := values.plain(value))
    if isinstance(value, str | int | float | bytes) or value is None:
        return value
    if kind is dict:
        return dict(sorted((canonical(item) for item in value.items()), key=repr))
    if isinstance(value, set | frozenset):
        return sorted((canonical(item, repr) for item in value), key=repr)
    # A named tuple is made from its items with `_make`.
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return getattr(kind, "_make", kind)(canonical(item, repr) for item in value)
    if values.is_our_constant(value):
        raise UnusableKey(f"{value!r}, which works only as an option's own value.")
    if re.fullmatch(r"<.* at 0x[0-9a-fA-F]+>", written(value)):
        raise UnusableKey(f"a {kind.__name__}, whose text is different every time. Use its id instead.")
    return value


class _KeyFormatter(string.Formatter):
    def get_field(self, field_name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        value, name = super().get_field(field_name, args, kwargs)
        return canonical(value), name


def filled(template: str, arguments: dict[str, Any]) -> str:
    # Most keys are made of text and whole numbers, which are canonical already. This is ten times quicker.
    if {str, int}.issuperset(map(type, arguments.values())) and "." not in template:
        return template.format_map(arguments)
    return _KeyFormatter().vformat(template, (), arguments)


@lru_cache(maxsize=256)
def fields_of(template: str) -> tuple[str, ...]:
    """The replacement fields of a template, nested ones included."""
    try:
        parts = [part[1:] for part in string.Formatter().parse(template)]
    except ValueError as error:
        raise ValueError(f"it is not a template ({error}). Write a literal brace twice.") from None
    if any(conversion not in (None, "r", "s", "a") for _, _, conversion in parts):
        raise ValueError("after '!' in a field, write r, s or a.")
    return tuple(name for field, spec, _ in parts if field is not None for name in (field, *fields_of(spec or "")))


def is_literal(key: str | Callable[..., Any]) -> bool:
    return isinstance(key, str) and not fields_of(key)


def printable(text: str) -> str:
    """Text that is short and safe to print, and differs wherever the original does."""
    safe = text
    if "\\" in text or not text.isprintable():
        safe = one_line(text[: LONGEST_PLAIN_KEY + 1].replace("\\", "\\\\"))
    if len(safe) <= LONGEST_PLAIN_KEY:
        return safe
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    # The cut must not leave half of an escape, which would change the meaning of the mark that follows.
    return safe[:80].rstrip("\\") + "\\#" + digest


def one_line(text: str) -> str:
    """Text that is safe to print, for people to read and not to tell keys apart."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def actor_scope(actor_name: str) -> str:
    """A scope is how all the keys of one actor or limiter start. A limiter's is its name."""
    return "@" + printable(actor_name).replace(":", "\\:").replace("~", "\\~")


def scoped_key(scope: str, value: str | None) -> str:
    return scope if value is None else f"{scope}:{printable(value)}"


def shared_key(value: str) -> str:
    key = printable(value)
    # Only an actor's scope may start with "@".
    return "\\" + key if key.startswith("@") else key


class KeyPattern(NamedTuple):
    """A key, or with ``open_ended``, all the keys that start with it."""

    start: str
    open_ended: bool = False

    @classmethod
    def of(cls, key: str | Callable[..., Any], scope: str | None) -> "KeyPattern":
        """The keys that a template or callable gives, in a scope or shared."""
        start, open_ended = "", callable(key)
        for text, field, _, _ in string.Formatter().parse("" if callable(key) else key):
            start += "" if open_ended else text
            open_ended = open_ended or field is not None
        return cls(shared_key(start) if scope is None else scoped_key(scope, start), open_ended)

    def matches(self, key: str) -> bool:
        return key.startswith(self.start) if self.open_ended else key == self.start

    def __str__(self) -> str:
        return self.start + "<...>" * self.open_ended
