"""An approver and an operator. Each notes what they mean to do before they do it."""

import threading
import time
import zlib
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from oncebox import State, WrongState
from oncebox._postgres.database import DATABASE_ERRORS
from oncebox_core.operations import approvals, interventions
from oncebox_core.operations.orders import Order
from oncebox_core.store.effects import search
from oncebox_core.store.effects.search import Filter
from tests.chaos.catalog import MARGIN

CORRECTED_AMOUNT = 950


class People(threading.Thread):
    def __init__(self, database, provider):
        super().__init__(daemon=True)
        self.notes = []
        self.leaving = threading.Event()
        self._database = database
        self._provider = provider

    def run(self):
        while not self.leaving.wait(0.5):
            with suppress(*DATABASE_ERRORS):
                for effect in self._find(State.AWAITING_APPROVAL):
                    self._judge(effect)
                for effect in self._find(State.FAILED):
                    self._do("retry", effect, interventions.retry)
                for effect in self._find(State.IN_DOUBT):
                    self._settle(effect)
                for effect in self._find(State.PROPOSED, State.READY, kind="text"):
                    if _lot(effect) == 0:
                        self._do("cancel", effect, interventions.cancel)

    def _find(self, *states, kind=None):
        with self._database.transaction() as tx:
            return search.by_ids(tx, search.matching_ids(tx, Filter(kind and (kind,), states), 300))

    def _judge(self, effect):
        if _lot(effect) < 3:
            self._do("reject", effect, approvals.reject)
        else:
            amount = CORRECTED_AMOUNT if _lot(effect) == 3 else effect.payload["amount"]
            self._do("approve", effect, approvals.approve, {"amount": amount}, amount=amount)

    def _settle(self, effect):
        """Truthfully, by the provider's own records. A text is left to its lookup, if that can tell."""
        if effect.kind == "text" and "its request has changed" not in effect.reason:
            return
        if (effect.kind, effect.idempotency_key) in self._provider.happened:
            self._do("resolve", effect, interventions.resolve, "done")
        elif datetime.now(UTC) - effect.state_since > timedelta(seconds=MARGIN):
            self._do("resolve", effect, interventions.resolve, "not-sent")

    def _do(self, verb, effect, operation, *arguments, **more):
        what = {"verb": verb, "kind": effect.kind, "key": effect.idempotency_key}
        self.notes.append(what | {"at": time.monotonic(), **more})
        with suppress(WrongState):
            order = Order("user:on-call", None, effect.revision, effect.attempt)
            self._database.run(operation, effect.id, order, *arguments)


def _lot(effect):
    return zlib.crc32(effect.idempotency_key.encode()) % 10
