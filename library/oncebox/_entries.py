"""Check a caller's intents, and turn them into the entries that the SQL functions take."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from oncebox import _limits
from oncebox._jsontext import encode
from oncebox._postgres.recording import Entry
from oncebox._tenants import checked_tenant
from oncebox.errors import InvalidInput, TooLarge
from oncebox.models import Intent, StoppedIntent

IntentLike = Intent | Mapping[str, Any]


def to_entries(intents: Iterable[IntentLike], *, keyed: bool) -> list[Entry]:
    listed = list(islice(intents, _limits.MAX_EFFECTS_PER_CALL + 1))
    if len(listed) > _limits.MAX_EFFECTS_PER_CALL:
        raise InvalidInput(
            f"One call takes at most {_limits.MAX_EFFECTS_PER_CALL:,} effects. Split it."
        )
    entries, size = [], 0
    for each in listed:
        entries.append(to_entry(_intent(each), keyed=keyed))
        size += len(encode(entries[-1]))
        if size > _limits.MAX_CALL_MIB * 2**20:
            raise TooLarge(f"One call takes at most {_limits.MAX_CALL_MIB} MiB in all. Split it.")
    return entries


def _intent(given: object) -> Intent:
    if isinstance(given, Intent):
        return given
    names = [field.name for field in fields(Intent)]
    if not isinstance(given, Mapping) or not {"kind", "payload"} <= set(given) <= set(names):
        raise InvalidInput(
            "Each effect must be an oncebox.Intent, or a dict with kind and payload "
            f"and no fields but {', '.join(names)}."
        )
    return Intent(**given)


def to_entry(intent: Intent, *, keyed: bool) -> Entry:
    if not keyed and (intent.key, intent.run, intent.tenant) != (None, None, None):
        raise InvalidInput("A decision's effects share its key, run and tenant. Leave theirs out.")
    return Entry(
        kind=_limits.checked_name("kind", intent.kind),
        payload=_limits.checked_json("payload", intent.payload),
        key=_limits.checked_name("key", intent.key) if keyed else None,
        run=checked_run(intent.run),
        run_at=None if intent.run_at is None else checked_run_at(intent.run_at),
        tenant=checked_tenant(intent.tenant),
        stopped=isinstance(intent, StoppedIntent),
    )


def checked_run(run: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return None if run is None else _limits.checked_json("run", run, _limits.MAX_RUN_KIB)


def checked_run_at(run_at: object) -> datetime:
    if not (isinstance(run_at, datetime) and run_at.tzinfo):
        raise InvalidInput("run_at must be a datetime with a time zone, as datetime.now(UTC) is.")
    if not 1970 <= run_at.year < 9999:
        raise InvalidInput("run_at must lie between the years 1970 and 9999.")
    return run_at.astimezone(UTC)
