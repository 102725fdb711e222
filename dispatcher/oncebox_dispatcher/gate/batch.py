"""The gate of a kind that has more than a schema.

No transaction is open while facts are read. So a verdict names the revision that it judged,
and is dropped if the effect has moved on meanwhile.
"""

from collections.abc import Callable
from dataclasses import replace

from oncebox._postgres.transactions import Db
from oncebox.states import State
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.operations import budgets, rules
from oncebox_core.operations.scopes import request_digest
from oncebox_core.store.effects import queue, verdicts
from oncebox_core.store.effects.queue import Job, Stop
from oncebox_core.store.effects.verdicts import Judged
from oncebox_dispatcher.attempt import Attempt, Lease
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.delivery.claim import held, prepare, write_stops
from oncebox_dispatcher.gate.admission import Admission
from oncebox_dispatcher.gate.judgement import Case, conclude
from oncebox_dispatcher.outbound.replies import plain
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import NoAnswer, gather_facts
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

_BATCH = 200
_ECHOED = (
    "The request uses a fact that holds the value of a ${...} reference, which cannot be stored. "
    "If that value is no secret, write it in the catalog."
)


class Gate:
    def __init__(self, name: str, worker: Worker, passed: Callable[[], None]) -> None:
        self._name = name
        self._worker = worker
        self._passed = passed

    async def run_once(self, definition: Definition) -> bool:
        """Judge one batch. True if more may be due."""
        database, secrets = self._worker.database, Secrets()
        limit = min(definition.kind.slots, _BATCH) if definition.calls_out else _BATCH
        admission = Admission(self._name, definition, self._worker, secrets)
        found = await database.run_async(admission.take, limit)
        if admission.admitted:
            jobs, scopes = zip(*admission.admitted, strict=True)
            gathered = await gather_facts(definition.askers, list(scopes), secrets)
            judged = [
                self._judge(definition, *each, secrets) for each in zip(jobs, gathered, strict=True)
            ]
            moves = await database.run_async(self._conclude, definition, judged)
            log_moves(self._name, [move for move in moves if move.to_state != State.READY])
            self._passed()
        return found

    def _judge(
        self, definition: Definition, job: Job, scope: Scope | NoAnswer, secrets: Secrets
    ) -> Case | tuple[Job, Stop]:
        if isinstance(scope, NoAnswer):
            return job, held(job, scope.reason)
        kind = definition.kind
        verdict = rules.judge(kind, scope)
        verdict = replace(verdict, reason=verdict.reason and secrets.scrub(verdict.reason))
        # Rules judge the facts as they came. What is stored, and so what is sent, is scrubbed.
        facts = plain(scope.values["facts"], secrets.scrub)
        stored = scope if facts == scope.values["facts"] else scope.plus(facts=facts)
        if verdict.decision == "hold":
            return job, held(job, verdict.reason or "")
        if verdict.decision in ("reject", "deny"):
            return Case(job, stored, verdict)
        if stored is not scope and request_digest(kind, stored) != request_digest(kind, scope):
            return job, held(job, _ECHOED)
        # Nobody should be asked to approve a request that cannot be made.
        trial = prepare(definition, Attempt(job, kind, Lease(0, 0, 0), secrets, stored))
        if isinstance(trial, Stop):
            return job, trial
        try:
            return Case(job, stored, verdict, rules.shares(kind, scope))
        except ExpressionError as error:
            return Case(job, stored, verdict, share_error=secrets.scrub(str(error)))

    def _conclude(
        self, db: Db, definition: Definition, judged: list[Case | tuple[Job, Stop]]
    ) -> list[Judged | Stop]:
        queue.guard_transaction(db, self._worker.lease_seconds)
        unmoved = queue.lock_unmoved(db, [e.job if isinstance(e, Case) else e[0] for e in judged])
        cases = [each for each in judged if isinstance(each, Case) and each.job.id in unmoved]
        stops = [each for each in judged if not isinstance(each, Case) and each[0].id in unmoved]
        # Those that a person let past a budget go first, so that no newcomer takes their share.
        cases.sort(key=lambda case: not case.job.approvals)
        ids = [case.job.id for case in cases]
        ledger = budgets.Ledger(db, (s for case in cases for s in case.shares), ids, lock=True)
        if definition.kind.budgets:
            budgets.give_back(db, ids)
        moves = [conclude(case, definition.kind, definition.version, ledger) for case in cases]
        ledger.save()
        verdicts.write(db, moves, self._worker.name, definition.version)
        return [*moves, *write_stops(db, stops, self._worker.name, definition.version)]
