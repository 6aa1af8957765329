"""Keys that different arguments never share by accident."""

import hashlib
import inspect
import pickle
import string
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dramatiq import MessageProxy

from ..._config import values
from ..._config.parameters import Parameters, Reader


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).hexdigest()


def _normal(value: Any) -> str:
    """Text that equal values share. JSON makes a list of a tuple, so those are equal here."""
    value = values.plain(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, str | bytes | int | float):
        return ascii(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_normal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{_normal(name)}:{_normal(item)}" for name, item in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return f"<{','.join(sorted(map(_normal, value)))}>"
    # Another encoder may carry any object, and an object's text need not tell it from others.
    return f"({pickle.dumps(value, 4).hex()})"


def all_arguments(parameters: Parameters) -> Reader[str]:
    """The key is a digest, because keys are shown to operators and arguments are not."""
    signature, defaults = inspect.Signature(list(parameters.declared.values())), {}
    for name, parameter in parameters.declared.items():
        if parameter.default is not parameter.empty:
            # No message can carry a default that cannot be pickled.
            with suppress(Exception):
                defaults[name] = _normal(parameter.default)

    def read(message: MessageProxy) -> str:
        given = signature.bind(*message.args, **message.kwargs).arguments
        # Defaults are left out, so a new parameter that has one changes no key.
        return _digest(sorted({name: _normal(value) for name, value in given.items()}.items() - defaults.items()))

    return read


def unambiguous(template: str, render: Reader[Any], read_field: Callable[[str], Reader[Any]]) -> Reader[Any]:
    """Where the text between two fields does not show which of them is which, a digest of the fields follows."""
    fields: list[Reader[Any]] = []
    # A separator is the set of characters between two fields. It is clear if it has one that no field has.
    separators, between = [], ""
    for text, name, spec, conversion in string.Formatter().parse(template):
        between += text
        if name is not None:
            separators += [set(between)] if fields else []
            converted = f"{name}!{conversion}" if conversion else name
            fields.append(read_field(f"{{{converted}:{spec}}}"))
            between = ""

    def read(message: MessageProxy) -> Any:
        key, texts = render(message), [field(message) for field in fields]
        characters = set("".join(texts))
        return key if all(separator - characters for separator in separators) else f"{key}#{_digest(texts)}"

    return read if separators else render
