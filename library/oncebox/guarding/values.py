"""What is stored of a guarded tool's arguments, and of what it returns or raises.

The tool was not written for an outbox, so no value is refused here, and none is changed or used up.
"""

import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from oncebox.shared import replies
from oncebox.shared.claims import Ending
from oncebox.shared.jsontext import dumps, encode
from oncebox.shared.limits import MAX_DEPTH, MAX_PAYLOAD_KIB, UNSTORABLE, fits_a_double, storable
from oncebox.shared.outcomes import Promises, said_by
from oncebox.shared.secrets import CREDENTIAL_NAME, UNNAMED, Scrubber

UNSTORED = "unstored"
_SECRET_FIELD = re.compile(
    r"(secret|pass(word|wd|phrase)|(api|private|secret)[-_]?key|(access|refresh|auth|api|bot)[-_]?token"
    r"|^authorization|^cookie|credentials?)$",
    re.I,
)
_URL_WITH_PASSWORD = re.compile(r"\w://[^\s:/@]*:[^\s/@]+@")
_WRITTEN_AS_TEXT = (date, time, timedelta, UUID, PurePath, AnyUrl)
# A short secret could be guessed from a quick digest.
_SHORT_SECRET, _SLOW_ROUNDS = 16, 100_000
_MOST_FIELDS = 1000


class _TooLarge(Exception):
    pass


class _Writer:
    """Copies a value as JSON. `is_whole` says whether the copy lacks nothing."""

    def __init__(self, room: float) -> None:
        self.is_whole = True
        self.secrets = _known_secrets()
        self._room = room

    def write(self, value: Any, parents: tuple[int, ...] = ()) -> Any:
        self._room -= len(value) if isinstance(value, str | bytes) else 1
        if self._room < 0:
            raise _TooLarge
        if isinstance(value, Enum):
            return self.write(value.value, parents)
        if isinstance(value, str):
            return self.text(str.__str__(value))
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float | Decimal):
            return value + 0 if fits_a_double(value) else self.other(value)
        if isinstance(value, _WRITTEN_AS_TEXT):
            return self.text(
                str(value) if isinstance(value, PurePath) else to_jsonable_python(value)
            )
        if len(parents) >= MAX_DEPTH - 3 or id(value) in parents:
            return self.other(value)
        parents = (*parents, id(value))
        if (fields := _fields_of(value)) is not None:
            return {storable(str(n)): self.field(str(n), v, parents) for n, v in fields.items()}
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.write(item, parents) for item in value]
            # A set's order would differ in each process.
            return items if isinstance(value, list | tuple) else sorted(items, key=dumps)
        return self.other(value)

    def field(self, name: str, value: Any, parents: tuple[int, ...]) -> Any:
        if isinstance(value, str) and value and _SECRET_FIELD.search(name):
            self.is_whole = False
            return UNNAMED
        return self.write(value, parents)

    def text(self, text: str) -> Any:
        written = storable(self.secrets.scrub(text))
        self.is_whole &= written == text
        return written

    def other(self, value: Any) -> Any:
        self.is_whole = False
        return {UNSTORED: f"a {type(value).__name__}"}


class _PayloadWriter(_Writer):
    """What cannot be stored gives way to its digest, so that a repeat is still recognised.

    The digest is within an object, so that a rule which reads it as text fails, and asks a person.
    """

    def __init__(self, hidden: Scrubber) -> None:
        super().__init__(float("inf"))
        self._hidden = hidden

    def field(self, name: str, value: Any, parents: tuple[int, ...]) -> Any:
        if isinstance(value, str) and value:
            # A short token is more likely a currency's name, or a page's.
            is_token = name.lower().endswith("token") and len(value) >= _SHORT_SECRET
            if is_token or _SECRET_FIELD.search(name):
                return self.secret(value)
        return self.write(value, parents)

    def secret(self, secret: str | bytes) -> dict[str, str]:
        if isinstance(secret, str):
            self._hidden.hide(secret)
        rounds = _SLOW_ROUNDS if len(secret) < _SHORT_SECRET else 1
        digest = hashlib.pbkdf2_hmac("sha256", _as_bytes(secret), b"oncebox", rounds, 8).hex()
        return {UNSTORED: f"a secret with the digest {digest}"}

    def text(self, text: str) -> Any:
        if self.secrets.scrub(text) != text or (
            len(text) < 2000 and _URL_WITH_PASSWORD.search(text)
        ):
            return self.secret(text)
        return _stand_in("text", _as_bytes(text)) if UNSTORABLE.search(text) else text

    def other(self, value: Any) -> Any:
        if isinstance(value, SecretStr | SecretBytes):
            return self.secret(value.get_secret_value())
        if isinstance(value, bytes | bytearray | memoryview):
            return _stand_in("data", bytes(value))
        if isinstance(value, int | float | Decimal):
            return _stand_in(
                "a number", (hex(value) if type(value) is int else str(value)).encode()
            )
        if isinstance(value, dict | list | tuple):
            with suppress(Exception):
                return _stand_in("nested data", encode(value))
        return super().other(value)


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, BaseModel):
        declared = type(value).model_fields
        return {
            (field and field.serialization_alias) or name: item
            for name, item in value
            if not ((field := declared.get(name)) and field.exclude)
        }
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode(errors="surrogatepass") if isinstance(text, str) else text


def _stand_in(what: str, content: bytes) -> dict[str, str]:
    digest = hashlib.sha256(content).hexdigest()[:32]
    return {UNSTORED: f"{what} of {len(content):,} bytes, with the digest {digest}"}


def _known_secrets() -> Scrubber:
    # Decoding the whole environment for each call would add a tenth to its time.
    return _secrets_in(tuple(getattr(os.environ, "_data", os.environ).items()))


@lru_cache(maxsize=1)
def _secrets_in(environment: object) -> Scrubber:
    secrets = Scrubber()
    secrets.hide_environment([name for name in os.environ if CREDENTIAL_NAME.search(name)])
    return secrets


def payload_of(arguments: Mapping[str, Any], hidden: Scrubber) -> dict[str, Any]:
    """The arguments as a payload that fits its limits. A live object, such as a client, is left out.

    `hidden` is given the secrets among them, since a result or an error may quote those.
    """
    writer, payload = _PayloadWriter(hidden), {}
    for name, value in arguments.items():
        writer.is_whole = True
        with suppress(Exception):  # An object that raises when it is read is a live one.
            written = writer.field(name, value, ())
            if writer.is_whole or list(written) != [UNSTORED]:
                payload[storable(name)] = written
    sizes = {name: len(encode({name: value})) for name, value in payload.items()}
    if len(sizes) > _MOST_FIELDS:
        return _stand_in("arguments", encode(payload))
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        if sum(sizes.values()) < MAX_PAYLOAD_KIB * 1024:
            return payload
        payload[name] = _stand_in("a value", encode(payload[name]))
        sizes[name] = len(encode({name: payload[name]}))
    is_small = sum(sizes.values()) < MAX_PAYLOAD_KIB * 1024
    return payload if is_small else _stand_in("arguments", encode(payload))


def ending_of_return(returned: Any, payload: dict[str, Any], *, is_error: bool = False) -> Ending:
    """`json` in its reply keeps the order of the result's fields, which jsonb does not."""
    writer, failure = _Writer(replies.MAX_STORED_BYTES), None
    try:
        failure = replies.failure_in(returned)
        is_sdk_object = hasattr(type(returned), "to_dict") and not hasattr(returned, "shape")
        written = writer.write(failure or (returned.to_dict() if is_sdk_object else returned))
    except Exception:  # The tool has acted, so nothing about its result may fail the call.
        start = writer.text(returned[:2000])[:1000] if isinstance(returned, str) else None
        written, writer.is_whole = start or writer.other(returned), False
    value, was_cut = replies.cut(replies.without_client_secrets(written))
    is_whole = writer.is_whole and not (was_cut or failure)
    reply: dict[str, Any] = {"json": dumps(value)} if is_whole else {"truncated": True}
    if not (mark := "its status says so" if is_error else replies.error_mark(value, payload)):
        return Ending("confirmed", None, reply, value)
    status = getattr(returned, "status_code", None) if failure else None
    has_lost = replies.says_lost_answer(f"{dumps(value)} status {status}") or (
        isinstance(returned, BaseException) and _has_lost_its_answer(returned)
    )
    reason = f"It returned an error: {mark}."
    return Ending("unknown" if has_lost else "errored", reason, reply | {"body": value})


def without_secrets(ending: Ending, hidden: Scrubber) -> Ending:
    told = [ending.reason, ending.reply, ending.result]
    if (scrubbed := hidden.scrub_json(told)) == told:
        return ending
    reason, reply, result = scrubbed
    kept = {name: part for name, part in (reply or {}).items() if name != "json"}
    return dataclasses.replace(
        ending, reason=reason, reply=kept | {"truncated": True}, result=result
    )


def refused_arguments(said: str) -> Ending:
    """The framework has turned the arguments down, so the tool never ran."""
    text = storable(_known_secrets().scrub(said[:2000]))[:1000]
    return Ending("refused", "Its arguments were not valid.", {"body": {"raised": text}})


def ending_of_error(error: BaseException, promises: Promises) -> Ending:
    scrub = _known_secrets().scrub
    message = storable(type(error).__name__ + said_by(error, scrub))
    reply = {"body": {"raised": message}}
    if promised := promises.outcome_of(error):
        reason = storable(scrub(promised.reason))[: replies.MAX_REASON_CHARACTERS]
        if promised.event == "not_sent":
            return Ending("not_sent", reason)
        return Ending("refused", reason, replies.stored_reply(promised.reply or {}, scrub))
    is_open = not isinstance(error, Exception) or _has_lost_its_answer(error)
    return Ending("unknown" if is_open else "errored", f"It raised {message}.", reply)


def _has_lost_its_answer(error: BaseException) -> bool:
    """A tool often wraps its SDK's error, or quotes it, so each error of the chain is read with its text."""
    chain, was_never_connected, has_lost = [error], False, False
    for each in chain:
        name = type(each).__name__
        was_never_connected |= bool(re.search("ConnectionRefused|ConnectError|gaierror", name))
        has_lost |= "ConnectionError" in name or "Accepted" in name
        if replies.has_lost_its_answer(each) or replies.says_lost_answer(name + said_by(each, str)):
            return True
        causes = [each.__cause__ or each.__context__, *getattr(each, "exceptions", ())]
        chain += [cause for cause in causes if isinstance(cause, BaseException) and len(chain) < 20]
    return has_lost and not was_never_connected


def is_stand_in(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == [UNSTORED]
