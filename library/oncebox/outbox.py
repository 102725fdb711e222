"""The synchronous outbox."""

import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from sqlalchemy import Engine

from oncebox.errors import InvalidInput, WaitTimeout
from oncebox.limits import checked_name
from oncebox.models import Decision, Effect, Intent, Key, Receipt
from oncebox.recorder import DEFAULT_DECISION, IntentLike, Recorder
from oncebox.states import AT_REST
from oncebox.store import reading, recording
from oncebox.store.database import Database, connect, find_url
from oncebox.store.db import Db, SyncHandle, adapt

EffectRef = int | Receipt | Effect
_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.01, 0.5


class Outbox:
    """Records effects in your transactions, and reads what became of them.

    `engine` is a SQLAlchemy engine or a database URL. Without one, it is ONCEBOX_DATABASE_URL,
    or the private database of `oncebox up` in the current folder.
    """

    def __init__(self, engine: Engine | str | None = None) -> None:
        if not isinstance(engine, Engine | str | None):
            raise TypeError(
                f"Outbox takes a SQLAlchemy Engine or a URL, not {type(engine).__name__}. "
                "AsyncOutbox takes an AsyncEngine."
            )
        self.engine = engine if isinstance(engine, Engine) else connect(find_url(engine))
        self.database = Database(self.engine)
        self.recorder = Recorder()

    def record(
        self,
        session: SyncHandle | Db,
        kind: str,
        key: Key,
        payload: Mapping[str, Any],
        *,
        run: Mapping[str, Any] | None = None,
        run_at: datetime | None = None,
    ) -> Receipt:
        """Record one effect. It never commits, and a refusal leaves the transaction usable."""
        return self.recorder.record(adapt(session), Intent(kind, payload, key, run, run_at))

    def record_many(self, session: SyncHandle | Db, effects: Iterable[IntentLike]) -> list[Receipt]:
        """Record up to 1,000 effects, all or none. Receipts come in the order given."""
        return self.recorder.record_many(adapt(session), effects)

    def decide(
        self,
        session: SyncHandle | Db,
        key: Key,
        effects: Iterable[IntentLike],
        name: str = DEFAULT_DECISION,
        *,
        run: Mapping[str, Any] | None = None,
    ) -> Decision:
        """Record an event's effects once. Any later run gets the first decision back."""
        return self.recorder.decide(adapt(session), key, effects, name, run)

    def decision(self, key: Key, name: str = DEFAULT_DECISION) -> Decision | None:
        """The committed decision for an event, if there is one."""
        identity = checked_name("key", key), checked_name("decision's name", name)
        with self.database.transaction() as db:
            self.recorder.require_schema(db)
            return recording.find_decision(db, *identity)

    def get(
        self, effect: EffectRef | None = None, *, kind: str | None = None, key: Key | None = None
    ) -> Effect | None:
        """A committed effect, by its id or receipt, or by its kind and idempotency key."""
        with self.database.transaction() as db:
            self.recorder.require_schema(db)
            if effect is not None:
                return reading.find_effect(db, effect_id(effect))
            return reading.find_by_key(db, checked_name("kind", kind), checked_name("key", key))

    def wait(self, effect: EffectRef, timeout: float = 30.0) -> Effect:
        """Wait until a committed effect has ended or is in doubt, holding no connection meanwhile.

        Raises `WaitTimeout` after `timeout` seconds. The effect carries on regardless.
        """
        deadline = time.monotonic() + timeout
        pause = _FIRST_POLL_SECONDS
        while True:
            current = self.get(effect)
            if current is None:
                raise reading.no_such_effect(effect_id(effect))
            if current.state in AT_REST:
                return current
            left = deadline - time.monotonic()
            if left <= 0:
                raise WaitTimeout(current)
            self._sleep(min(pause, left))
            pause = min(pause * 1.5, _SLOWEST_POLL_SECONDS)

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)


def effect_id(effect: EffectRef) -> int:
    if isinstance(effect, Receipt | Effect):
        return effect.id
    try:
        return int(effect)
    except (TypeError, ValueError):
        raise InvalidInput(
            "An effect's id is a number. To find one by key, use get(kind=..., key=...)."
        ) from None
