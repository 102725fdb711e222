"""Put a gateway in front of each server in a host's configuration, or take them out.

Only the members that change are rewritten, so comments, order and spacing stay as they were.
"""

import hashlib
import ipaddress
import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from oncebox.errors import InvalidInput

# A remote server's address and headers move into its own entry's `env`, and so stay off any command line.
URL_VARIABLE, HEADER_PREFIX, _TYPE_VARIABLE = (
    "ONCEBOX_SERVER_URL",
    "ONCEBOX_HEADER_",
    "ONCEBOX_SERVER_TYPE",
)
_MOST_BYTES, _MOST_DEPTH = 50 * 2**20, 200
_BLANK = re.compile(r"(?:\s+|//[^\r\n]*|/\*.*?\*/)*+", re.DOTALL)
_COMMA = re.compile(rf"{_BLANK.pattern}, ?", re.DOTALL)
_STRING = r'"(?:[^"\\\r\n]++|\\.)*+"'
_SCALAR = re.compile(rf"{_STRING}|[-\w.+]+")


@dataclass(slots=True)
class _Node:
    """A JSON value and where it stands. A member of an object begins at its name."""

    start: int
    end: int
    value: Any
    parts: dict[Any, "_Node"] = field(default_factory=dict)
    begins: int = 0


class _Reader:
    """Reads JSON with comments and trailing commas, and keeps each value's place, which no library does."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def document(self) -> _Node:
        if self._next() != "{":
            raise self._fault("it must begin with {" if self._next() else "it is empty")
        node = self._node(0)
        if self._next():
            raise self._fault("there is more after the last bracket")
        return node

    def _next(self) -> str:
        self._at = _BLANK.match(self._text, self._at).end()  # type: ignore[union-attr]
        return self._text[self._at : self._at + 1]

    def _fault(self, cause: str) -> ValueError:
        found = self._text[self._at : self._at + 1]
        if found and not found.isascii():
            cause += f", and {found!r} is no part of JSON"
        return ValueError(f"on line {len(self._text[: self._at + 1].splitlines()) or 1}, {cause}")

    def _node(self, depth: int) -> _Node:
        opening, start = self._next(), self._at
        if opening not in ("{", "[") or depth > _MOST_DEPTH:
            with suppress(ValueError):
                if found := _SCALAR.match(self._text, start):
                    value, self._at = json.loads(found[0]), found.end()
                    return _Node(start, self._at, value)
            raise self._fault(
                "a value is missing or wrong. Text takes plain double quotes, and \\\\ for a backslash"
            )
        parts: dict[Any, _Node] = {}
        closing, self._at = "}" if opening == "{" else "]", start + 1
        while self._next() != closing:
            begins, name = self._at, len(parts)
            if opening == "{":
                name = self._node(_MOST_DEPTH + 1).value
                if not isinstance(name, str) or self._next() != ":":
                    raise self._fault("a name in quotes and a colon are expected")
                if name in parts:
                    raise self._fault(f"{name!r} is given twice")
                self._at += 1
            parts[name] = self._node(depth + 1)
            parts[name].begins = begins
            if self._next() not in (",", closing):
                raise self._fault(f"a comma or {closing} is missing")
            self._at += self._next() == ","
        self._at += 1
        values = {name: part.value for name, part in parts.items()}
        return _Node(start, self._at, values if opening == "{" else [*values.values()], parts)


_Edit = tuple[int, int, str]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _servers(root: _Node) -> Iterator[tuple[str, _Node]]:
    """VS Code has `servers`, also under `mcp` in its settings. Claude Code has each project's too."""
    projects = root.parts["projects"].parts.values() if "projects" in root.parts else ()
    holders = [(each, "mcpServers") for each in (root, *projects)]
    holders += [(each, "servers") for each in (root, root.parts.get("mcp")) if each]
    for holder, name in holders:
        if name in holder.parts and isinstance(holder.parts[name].value, dict):
            yield from holder.parts[name].parts.items()


def _own_words(entry: Any) -> list[Any] | None:
    """The arguments from `gateway` on, if the entry starts Oncebox."""
    arguments = entry.get("args") if isinstance(entry.get("args"), list) else []
    if Path(str(entry.get("command"))).stem == "oncebox":
        return list(arguments)
    return list(arguments[2:]) if arguments[:2] == ["-m", "oncebox_service"] else None


class _LeftAlone(Exception):
    pass


def _legal(name: str) -> str:
    """Servers of one name share their kinds, so a digest stands for the letters that are lost."""
    legal = re.sub(r"^(?=[^A-Za-z]|oncebox(_|$)|$)", "mcp_", re.sub(r"[^A-Za-z0-9_-]", "_", name))
    if name.isascii() and len(legal) <= 40:
        return legal
    return f"{legal[:33]}_{hashlib.sha256(json.dumps(name).encode()).hexdigest()[:6]}"


def _in_place_of(node: _Node, text: str, entry: dict[str, Any]) -> _Edit:
    """The entry's comments move ahead of it."""
    found = re.findall(
        rf"{_STRING}|(//[^\r\n]*\r?\n?|/\*.*?\*/)", text[node.start : node.end], re.DOTALL
    )
    return node.start, node.end, "".join(found) + _as_json(entry)


def _wrap(name: str, node: _Node, text: str, program: list[str], flags: list[str]) -> list[_Edit]:
    entry, parts = node.value, node.parts
    if not isinstance(entry, dict):
        raise _LeftAlone("it is no server's entry")
    if _own_words(entry) is not None:
        raise _LeftAlone("it starts Oncebox already. To change its options, run --undo first")
    own = [*program[1:], "gateway", _legal(name), *flags]
    if "command" not in entry:
        return [_in_place_of(node, text, _wrapped_site(entry, program[0], own))]
    command, arguments = entry["command"], entry.get("args", [])
    if not (isinstance(command, str) and command and isinstance(arguments, list)):
        raise _LeftAlone("its command must be text, and its args a list")
    # Cursor takes a whole command line in `command`.
    first = command.partition(" ")[0]
    is_program = not re.search(r"[/\\$]", first) or os.path.isfile(first)  # noqa: PTH113
    is_line = " " in command and not arguments and is_program and "\\" not in command
    try:
        words = _as_json([*own, "--", *(shlex.split(command) if is_line else [command])])
    except ValueError:
        raise _LeftAlone("its command has a quote that is not closed") from None
    starting, at = _as_json(program[0]), parts["command"]
    if "args" not in parts:
        return [(at.start, at.end, f'{starting}, "args": {words}')]
    inside = parts["args"].start + 1
    return [
        (at.start, at.end, starting),
        (inside, inside, words[1:-1] + (", " if arguments else "")),
    ]


def _wrapped_site(entry: dict[str, Any], command: str, own: list[str]) -> dict[str, Any]:
    url, headers, sort = entry.get("url"), entry.get("headers") or {}, entry.get("type")
    if not (isinstance(url, str) and isinstance(headers, dict)):
        raise _LeftAlone("it has neither a command nor a url")
    if sort == "sse" or (sort is None and url.rstrip("/").endswith("/sse")):
        raise _LeftAlone(
            "it uses the old SSE transport. Put a bridge such as mcp-remote in its command"
        )
    if entry.keys() & {"oauth", "auth", "headersHelper", "env"} or not (headers or _is_local(url)):
        raise _LeftAlone(
            "its host may sign in to it. Put a bridge such as mcp-remote in its command"
        )
    if any(str(each).startswith("Bearer obx_") for each in headers.values()):
        raise _LeftAlone("it is Oncebox already")
    env = {URL_VARIABLE: url} | {HEADER_PREFIX + name: value for name, value in headers.items()}
    rest = {name: value for name, value in entry.items() if name not in ("type", "url", "headers")}
    typed = {"type": "stdio"} if sort else {}
    return (
        typed
        | {"command": command, "args": own, "env": env | ({_TYPE_VARIABLE: sort} if sort else {})}
        | rest
    )


def _is_local(url: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def _unwrap(node: _Node, text: str) -> list[_Edit]:
    entry = node.value
    if not isinstance(entry, dict) or (_own_words(entry) or [])[:1] != ["gateway"]:
        raise _LeftAlone("it has no gateway in front of it")
    if "--" in entry["args"][:-1]:
        place, arguments, command = (
            entry["args"].index("--") + 1,
            node.parts["args"],
            node.parts["command"],
        )
        comma = _COMMA.match(text, arguments.parts[place].end)
        after = comma.end() if comma else arguments.parts[place].end
        return [
            (command.start, command.end, _as_json(entry["args"][place])),
            (arguments.start + 1, after, ""),
        ]
    if URL_VARIABLE not in (env := entry.get("env") or {}):
        raise _LeftAlone("only the catalog says where its server is")
    headers = {
        n.removeprefix(HEADER_PREFIX): v for n, v in env.items() if n.startswith(HEADER_PREFIX)
    }
    site = {"type": env.get(_TYPE_VARIABLE), "url": env[URL_VARIABLE], "headers": headers}
    rest = {
        name: value
        for name, value in entry.items()
        if name not in ("type", "command", "args", "env")
    }
    return [_in_place_of(node, text, {name: value for name, value in site.items() if value} | rest)]


@dataclass(frozen=True, slots=True)
class Rewritten:
    changed: list[str]
    left_alone: list[tuple[str, str]]  # Each is a server and the reason.
    backup: Path | None


def rewrite(path: Path, program: list[str] | None, flags: list[str]) -> Rewritten:
    """`program` starts Oncebox. Without it, the gateways are taken out."""
    path, before = path.resolve(), _read(path)
    backup = path.with_name(path.name + ".oncebox-backup")
    after, changed, left_alone = _edited(before, path, program, flags)
    if not changed:
        return Rewritten([], left_alone, None)
    try:
        if program is None:
            after = _as_before(after, backup)
        else:
            # A file that has gateways must not take the place of the one that had none.
            if backup.exists() and _edited(before, path, None, [])[1]:
                backup = path.with_name(path.name + ".2.oncebox-backup")
            _replace(backup, before, like=path)
        _replace(path, after, like=path)
    except OSError as error:
        raise InvalidInput(
            f"{path} was left alone, since its folder cannot be written to: {error.strerror}."
        ) from None
    return Rewritten(changed, left_alone, backup if program else None)


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InvalidInput(
                f"{path} was left alone, since it is larger than {_MOST_BYTES >> 20} MiB."
            )
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(
            f"Cannot read {path}: {error.strerror}. Name the host's configuration file."
        ) from None


def _text_of(content: bytes) -> tuple[str, str]:
    """A byte order mark stays in the text, so that the file is written back as it was."""
    encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(content[:2], "utf-8")
    return content.decode(encoding), encoding


def _edited(
    content: bytes, path: Path, program: list[str] | None, flags: list[str]
) -> tuple[bytes, list[str], list[tuple[str, str]]]:
    try:
        text, encoding = _text_of(content)
        root = _Reader(text.replace("\ufeff", " ", text.startswith("\ufeff"))).document()
    except UnicodeDecodeError:
        raise InvalidInput(
            f"{path} was left alone, since it is not UTF-8. Save it as that."
        ) from None
    except ValueError as error:
        raise InvalidInput(f"{path} was left alone, since it is not JSON: {error}.") from None
    edits, changed, left_alone = list[_Edit](), [], []
    for name, node in _servers(root):
        try:
            edits += _wrap(name, node, text, program, flags) if program else _unwrap(node, text)
            changed.append(name)
        except _LeftAlone as reason:
            left_alone.append((name, str(reason)))
    if not (changed or left_alone):
        raise InvalidInput(
            f"{path} has no server under `mcpServers` or `servers`. Name the host's MCP configuration."
        )
    for start, end, written in sorted(edits, reverse=True):
        text = text[:start] + written + text[end:]
    return text.encode(encoding, "backslashreplace"), changed, left_alone


def _as_before(unwrapped: bytes, backup: Path) -> bytes:
    """The backup's very bytes, if nothing but gateways has been put into the file since."""
    with suppress(OSError, InvalidInput):
        kept = backup.read_bytes()
        if _edited(_edited(kept, backup, ["oncebox"], [])[0], backup, None, [])[0] == unwrapped:
            return kept if _edited(kept, backup, None, [])[0] == kept else unwrapped
    return unwrapped


def _replace(path: Path, content: bytes, *, like: Path) -> None:
    """A host may read the file at any moment, and it may hold secrets."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        try:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
            shutil.copymode(like, draft.name)
            Path(draft.name).replace(path)
        finally:
            Path(draft.name).unlink(missing_ok=True)
