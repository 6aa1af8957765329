"""Joining a Lua file and the modules that it requires into one script, because Redis has no ``require``.

Each file goes in whole, as it is on disk. ``require('window')`` means the package's one file named window.lua.
Redis runs a script from the top for each request, so a module costs time only when a request requires it.
"""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parent.parent
_REQUIRE = re.compile(r"require\('(\w+)'\)")
_LINE_IN_ERROR = re.compile(r"(?:@?user_script|\[string \"<python>\"\]): ?(\d+)")


class Script(NamedTuple):
    source: bytes
    sha: bytes
    #: For each line of the source, its file and line on disk.
    locations: tuple[str, ...]

    def located(self, error: str) -> str:
        """An error of this script, with its line numbers replaced by locations on disk."""
        return _LINE_IN_ERROR.sub(lambda match: self.locations[int(match[1]) - 1], error)

    def failed_line(self, error: str) -> str:
        match = _LINE_IN_ERROR.search(error)
        return self.source.decode().splitlines()[int(match[1]) - 1] if match else ""


@cache
def lua_files() -> dict[str, Path]:
    return {path.stem: path for path in _PACKAGE.rglob("*.lua")}


def _located_lines(name: str) -> list[tuple[str, str]]:
    path = lua_files()[name]
    place = path.relative_to(_PACKAGE).as_posix()
    return [(text, f"{place}:{number}") for number, text in enumerate(path.read_text("utf-8").splitlines(), 1)]


def _modules_of(command: str) -> list[str]:
    names = [command]
    for name in names:
        required = dict.fromkeys(_REQUIRE.findall(lua_files()[name].read_text("utf-8")))
        names += [each for each in required if each not in names]
    return names[1:]


@cache
def script(command: str) -> Script:
    lines = [("local loaded = {} local package = {loaded = loaded}", command)]
    lines.append(("local function require(name) if loaded[name] then return loaded[name]", command))
    for module in _modules_of(command):
        lines.append((f"elseif name == '{module}' then loaded[name] = (function()", module))
        lines += [*_located_lines(module), ("end)()", module)]
    lines += [("end return loaded[name] end", command), *_located_lines(command)]
    texts, locations = zip(*lines, strict=True)
    source = "\n".join(texts).encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode(), locations)
