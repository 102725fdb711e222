"""An approver, an operator and a bank's webhook handler. Each notes what they mean to do before they do it."""

import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

from psycopg.errors import LockNotAvailable

from oncebox import NotFound, State, WrongState
from oncebox.shared.database import DATABASE_ERRORS, sqlstate
from oncebox_core import approvals, interventions, undo
from oncebox_core.effects import history, search
from oncebox_core.effects.search import Filter
from oncebox_core.failover import queries, recovery
from oncebox_core.interventions import Order
from tests.chaos.catalog import IN_PLACE, MARGIN, RECORDED, make
from tests.chaos.checker import WITH_LOOKUP
from tests.chaos.provider import DECLINED

ON_CALL = "user:on-call"
CORRECTED_AMOUNT = 950
_WITHOUT_LOOKUP = tuple({*make(0)["kinds"], *IN_PLACE} - set(WITH_LOOKUP))
_AT_ONCE = 500


class People(threading.Thread):
    """Whoever holds `desk` keeps them from deciding anything."""

    def __init__(self, outbox, provider):
        super().__init__(daemon=True)
        self.notes = []
        self.leaving = threading.Event()
        self.desk = threading.Lock()
        self._outbox, self._database = outbox, outbox.database
        self._provider = provider

    def run(self):
        duties = [self._settle_doubts, self._undo_events, self._decide, self._report_payouts]
        with ThreadPoolExecutor(3) as pool:
            while not self.leaving.wait(0.3):
                with self.desk, suppress(*DATABASE_ERRORS, WrongState):
                    # A dispatcher that was cut off can report a loss long after a failover.
                    if self._database.run(queries.is_rewound):
                        recovery.end_in_doubt(self._database, ON_CALL)
                    list(pool.map(_try_to, duties))

    def _settle_doubts(self):
        for kinds in (_WITHOUT_LOOKUP, WITH_LOOKUP):
            for effect in self._find(State.IN_DOUBT, kinds=kinds):
                self._settle(effect)

    def _decide(self):
        for effect in self._find(State.AWAITING_APPROVAL):
            self._judge(effect)
        for effect in self._find(State.FAILED, kinds=DECLINED):
            self._do("retry", effect, interventions.retry)
        for effect in self._find(State.PROPOSED, State.READY, kinds=("text",)):
            cancelled = _lot(effect) == 0 and self._do("cancel", effect, interventions.cancel)
            if cancelled and cancelled.state == State.CANCELLED:
                self._note("stopped", effect)
        for effect in self._find(State.PROPOSED, State.READY, kinds=IN_PLACE):
            if _age(effect) > MARGIN:  # Its caller has given up.
                self._do("cancel", effect, interventions.cancel)

    def _undo_events(self):
        for key in self._database.run(lambda tx: tx.values("SELECT key FROM to_undo")):
            self.notes.append({"verb": "undo", "kind": "seat", "key": key, "at": time.monotonic()})
            self._database.run(_undo, key)

    def _find(self, *states, kinds=None):
        with self._database.transaction() as tx:
            found = search.by_ids(tx, search.matching_ids(tx, Filter(kinds, states), _AT_ONCE))
        # An effect can move between those two reads, as when a late confirmation ends its doubt.
        return [effect for effect in found if effect.state in states]

    def _judge(self, effect):
        if _lot(effect) < 3 or effect.kind in (*RECORDED, *IN_PLACE):
            events = {each.event for each in self._database.run(history.read, effect.id)}
            self._do("reject", effect, approvals.reject, was_stopped="taken_up" in events)
        else:
            amount = CORRECTED_AMOUNT if _lot(effect) == 3 else effect.payload["amount"]
            self._do("approve", effect, approvals.approve, {"amount": amount}, amount=amount)

    def _settle(self, effect):
        """Truthfully, by the provider's own records. An effect is left to its lookup, if that can tell."""
        if effect.kind in WITH_LOOKUP and "its request has changed" not in effect.reason:
            return
        name, amounts = name_of(effect.kind, effect.payload), self._provider.amounts
        has_happened, otherwise = name in amounts, "not-sent"
        if effect.kind in (*RECORDED, *IN_PLACE):
            has_happened = amounts.get(name) == effect.payload["amount"]
            # A failover may have forgotten how another execution settled the same order.
            is_settled = any((kind, name[1]) in amounts for kind in RECORDED)
            otherwise = "failed" if is_settled or effect.kind in IN_PLACE else otherwise
        # A caller gets time to run into its own doubt.
        if _age(effect) > MARGIN or (has_happened and effect.kind not in IN_PLACE):
            trail = [
                (e.event, e.at.timestamp()) for e in self._database.run(history.read, effect.id)
            ]
            if not trail:  # It has ended by itself since it was found, and has been archived.
                return
            resolution = "done" if has_happened else otherwise
            since = effect.state_since.timestamp()
            self._do("resolve", effect, interventions.resolve, resolution, trail=trail, since=since)

    def _report_payouts(self):
        """Reports come early, late and twice. Those that a fault swallows are left to the lookup."""
        waiting, now = self._provider.to_report, time.monotonic()
        for key in [waiting.popleft() for _ in range(len(waiting))]:
            if self._provider.happened["payout", key] > now:
                waiting.append(key)
                continue
            with self._outbox.engine.begin() as connection:
                for _ in range(1 + (zlib.crc32(key.encode()) % 5 == 0)):
                    self._outbox.settle(connection, "payout", key, "done")

    def forget_since(self, moment):
        """A failover forgets the cancellations of its gap, which is a stated limit."""
        self.notes = [n for n in self.notes if n["verb"] != "stopped" or n["at"] < moment]

    def _note(self, verb, effect, **more):
        kind, key = name_of(effect.kind, effect.payload)
        self.notes.append({"verb": verb, "kind": kind, "key": key, "at": time.monotonic(), **more})

    def _do(self, verb, effect, operation, *arguments, **more):
        self._note(verb, effect, **more)
        # On a busy machine an effect can end, and be archived, before its turn in the list comes.
        with suppress(WrongState, NotFound):
            order = Order(ON_CALL, None, effect.revision, effect.attempt)
            return self._database.run(operation, effect.id, order, *arguments)


def _age(effect):
    return (datetime.now(UTC) - effect.state_since).total_seconds()


def name_of(kind, payload):
    """As the provider knows an effect. The two replies of one event count as two kinds."""
    return f"{kind}{payload.get('line', '')}", payload["event"]


def insist(order, *arguments):
    """An order waits 5 s for a lock and is then repeated, since a frozen dispatcher can hold one longer."""
    for _ in range(5):
        try:
            return order(*arguments)
        except DATABASE_ERRORS as error:
            if sqlstate(error) != LockNotAvailable.sqlstate:
                raise
    return order(*arguments)


def _try_to(duty):
    with suppress(*DATABASE_ERRORS, WrongState):
        duty()


def _undo(tx, key):
    """The request is struck off in the same transaction, so a failover that forgets one forgets both."""
    undo.undo_event(tx, key, Order(ON_CALL, None))
    tx.values("DELETE FROM to_undo WHERE key = :key", key=key)


def _lot(effect):
    return zlib.crc32(effect.idempotency_key.encode()) % 10
