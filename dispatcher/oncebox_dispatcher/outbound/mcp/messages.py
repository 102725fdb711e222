"""Keep what a server sends within bounds, before the SDK parses it."""

import re

from oncebox._jsontext import encode, loads

UNREAD = "oncebox/unread"
_EDGE = 256
_ID = rb'"id"\s*:\s*(?P<id>\d+|"[\w-]+")'
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_OPENING = re.compile(
    rb'(?P<field>data: ?)?\s*\{(?:\s*(?:%b|%b)\s*,)*\s*"(?P<sort>result|error)"\s*:\s*\{'
    % (_ID, _VERSION)
)
_CLOSING = re.compile(rb"\}(?:\s*,\s*(?:%b|%b))*\s*\}\s*\Z" % (_ID, _VERSION))
# Inside a JSON string these quotes would be escaped, so no text can pass for one of these keys.
_NO_SUCCESS = re.compile(rb'"isError"\s*:\s*true|"resultType"\s*:\s*"(?!complete)\w{8}')


class Gatherer:
    """Gathers one message at a time. Of one past the limit, it keeps only how the call ended."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._kept, self._size = bytearray(), 0
        self._head, self._has_failed = b"", False

    def add(self, piece: bytes) -> None:
        self._size += len(piece)
        self._kept += piece
        if self._size > self._limit:
            self._head = self._head or bytes(self._kept[:_EDGE])
            self._has_failed = self._has_failed or _NO_SUCCESS.search(self._kept) is not None
            del self._kept[:-_EDGE]

    def take(self) -> bytes:
        kept = bytes(self._kept)
        if self._size > self._limit:
            said = f"The server's answer was larger than the {self._limit >> 20} MiB that are read."
            kept = stand_in(self._head, kept, said, has_failed=self._has_failed)
        self._start_afresh()
        return kept

    def lines(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes."""
        first, *whole = chunk.split(b"\n")
        self.add(first)
        if not whole:
            return []
        lines = [self.take(), *whole[:-1]]
        self.add(whole[-1])
        return lines


def stand_in(head: bytes, tail: bytes, said: str, *, has_failed: bool) -> bytes:
    """A short answer in place of one that cannot be used. It is empty if that was no answer at all."""
    opening, closing = _OPENING.match(head), _CLOSING.search(tail[-_EDGE:])
    if not (opening and closing and (request := opening["id"] or closing["id"])):
        return b""
    result = {
        "content": [{"type": "text", "text": said}],
        "isError": has_failed or opening["sort"] == b"error",
        "resultType": "complete",
        "_meta": {UNREAD: True},
    }
    return (opening["field"] or b"") + encode(
        {"jsonrpc": "2.0", "id": loads(request), "result": result}
    )


def is_chatter(message: bytes) -> bool:
    """Whether it is a notification that nothing here needs, such as a log line or progress."""
    is_whole = message.lstrip().startswith(b"{") and message.rstrip().endswith(b"}")
    is_needed = b'"id"' in message or b"list_changed" in message
    return is_whole and b'"method"' in message and not is_needed
