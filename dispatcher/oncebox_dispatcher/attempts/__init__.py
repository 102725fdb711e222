"""Run attempts: claim, send, settle. Any process with the database and the kind's secrets can do so.

    async with Executor(database_url) as executor:
        claim = await executor.claim(Turn(await executor.definition("charge")))
        for claimed in claim.calls:
            await executor.settle(await executor.send(claimed))

A claim may be empty and give `ask_again_in`, as it does until peers know of this process. A kind
with rules must first pass a dispatcher's gate. A dispatcher is a loop around this.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct

from oncebox.shared import tracing
from oncebox.shared.database import Database, connect_async
from oncebox.shared.outcomes import Committed, Confirmed, NotSent, Outcome, Unknown
from oncebox.shared.transactions import Transaction, run_bridged
from oncebox_core import catalog
from oncebox_core.effects.moves import Settlement
from oncebox_dispatcher import telemetry
from oncebox_dispatcher.attempts.claim import Claim, Claimed, claim_batch
from oncebox_dispatcher.attempts.settlement import settlement_of, write_row
from oncebox_dispatcher.attempts.writer import OutcomeWriter
from oncebox_dispatcher.heartbeat import ClaimLog, Heartbeat
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.polling import PATIENCE_SECONDS, every, logging_errors
from oncebox_dispatcher.senders.base import Attempt, Call, RowWrite
from oncebox_dispatcher.telemetry import log, log_moves, where_raised
from oncebox_dispatcher.tenants import Turn
from oncebox_dispatcher.worker import Definition, Definitions, Worker, worker_name

_CONNECTIONS = 4
_INTRODUCTION_SECONDS = 0.05
_UNCONFIRMED_CLAIM = NotSent("The database did not confirm the claim, so nothing was sent.")


class Sent(Struct):
    """An attempt whose call is over. `lingering` is a call that could not be stopped, and may yet report."""

    claimed: Claimed
    settlement: Settlement
    is_stored: bool = False
    lingering: Awaitable[Outcome] | None = None


class Executor:
    """While it is entered, it renews its leases and sends the heartbeat by which a failover is noticed."""

    def __init__(
        self,
        database_url: str,
        lease_seconds: float = 30,
        on_rewind: Literal["hold", "continue"] = "hold",
        state_folder: Path | None = None,
        on_forgotten: Callable[[], None] = lambda: None,
    ) -> None:
        database = Database(
            connect_async(database_url, _CONNECTIONS, prepares=True), PATIENCE_SECONDS
        )
        # Renewals and heartbeats have connections of their own, so that busy claims cannot delay them.
        self._renewals = Database(connect_async(database_url, 2), PATIENCE_SECONDS)
        self._resources, name = Resources(database_url), worker_name()
        definitions, claim_log = Definitions(self._resources), ClaimLog(name, state_folder)
        self.worker = Worker(name, lease_seconds, database, definitions, claim_log)
        self._writer = OutcomeWriter(self.worker)
        self._heartbeat = Heartbeat(
            claim_log,
            lease_seconds,
            self._renewals,
            on_forgotten,
            goes_on_regardless=on_rewind == "continue",
        )
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        with logging_errors("heartbeat"):
            await self._heartbeat.beat()
        renew = partial(self._writer.leases.renew, self._renewals)
        loops = (
            self._writer.run(),
            self._heartbeat.run(),
            every(self.worker.lease_seconds / 4, "renew", renew),
        )
        self._tasks = list(map(asyncio.create_task, loops))
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        if error_type is None:
            await self._heartbeat.retire()
        await self.close()

    async def close(self) -> None:
        self.worker.claim_log.file.close()
        await self._resources.close()
        await self.worker.database.close_async()
        await self._renewals.close_async()

    async def definition(self, kind: str) -> Definition:
        """The kind's newest version."""

        def read(tx: Transaction) -> Definition:
            version = catalog.read_kinds(tx, [catalog.require_kind(tx, kind)])[kind].version
            return self.worker.definitions.get(tx, kind, version)

        definition = await self.worker.database.run_async(read)
        await self.worker.definitions.warm_up(kind)
        return definition

    async def claim(self, turn: Turn, limit: int = 1) -> Claim:
        """Mark up to `limit` due effects as running, and commit. Each call must then be sent and settled."""
        # Until its peers have seen this process, a failover could hide its claims.
        if turn.definition.kind.needs_peers_to_know and not self.worker.claim_log.is_known_to_peers:
            return Claim(ask_again_in=_INTRODUCTION_SECONDS)
        began = time.monotonic()
        claim = await run_bridged(claim_batch, self.worker, turn, limit)
        telemetry.meter(turn.definition.name).claim.observe(time.monotonic() - began)
        log_moves(turn.definition.name, claim.stops)
        for each in claim.calls:
            self._writer.leases.hold(each.attempt)
        return claim

    async def send(self, claimed: Claimed) -> Sent:
        attempt = claimed.attempt
        # An unconfirmed claim may have committed all the same. Its effects are given back as not
        # sent, because letting their leases run out would put them in doubt.
        outcome = (
            await self._call(attempt, claimed.call) if claimed.is_confirmed else _UNCONFIRMED_CLAIM
        )
        if not isinstance(outcome, Confirmed):
            claimed.newest.forget_connection(attempt.secrets)
        if lingering := outcome.lingering if isinstance(outcome, Unknown) else None:
            self._writer.leases.linger(attempt)
        # Only the settlement is kept, since a parsed reply can take 20 MB, and hundreds may wait.
        settlement = settlement_of(attempt, outcome)
        return Sent(claimed, settlement, isinstance(outcome, Committed), lingering)

    async def _call(self, attempt: Attempt, call: Call) -> Outcome:
        job, began = attempt.job, time.monotonic()
        span = tracing.begin_attempt(job.kind, job.id, attempt.number, job.tenant, job.run)
        outcome: Outcome
        try:
            if not attempt.lease.is_surely_held():
                outcome = NotSent("The lease was nearly over, so the call was not started.")
            elif isinstance(call, RowWrite):
                outcome = await write_row(attempt, call, self.worker.name)
            else:
                outcome = await call()
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # A panic in a compiled library is no Exception.
            outcome = Unknown(f"The call failed unexpectedly: {where_raised(error)}.")
        telemetry.meter(attempt.job.kind).call.observe(time.monotonic() - began)
        tracing.end_attempt(span, outcome.event)
        return outcome

    async def await_late_outcome(self, sent: Sent) -> Sent:
        """A thread cannot be stopped, and what it reports after its timeout still counts."""
        assert sent.lingering
        attempt = sent.claimed.attempt
        log.warning("a call outlives its timeout", kind=attempt.job.kind, effect=attempt.job.id)
        outcome = await sent.lingering
        self._writer.leases.stop_lingering(attempt)
        return Sent(sent.claimed, settlement_of(attempt, outcome))

    async def settle(self, sent: Sent) -> None:
        """Returns once the database has the outcome."""
        claimed, attempt = sent.claimed, sent.claimed.attempt
        if had_lease := sent.is_stored:
            log_moves(attempt.job.kind, [sent.settlement])
        else:
            had_lease = await self._writer.store(
                attempt.job, sent.settlement, claimed.newest, only_if_held=not claimed.is_confirmed
            )
        self._writer.leases.release(attempt)
        if had_lease:
            telemetry.meter(attempt.job.kind).settled(sent.settlement, attempt.due_since)
