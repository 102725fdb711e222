import asyncio
import signal
import time
from datetime import UTC, datetime, timedelta

import pytest

from oncebox.shared.outcomes import Confirmed
from oncebox_core.effects import moves, queue
from oncebox_core.effects.follow_ups import move
from oncebox_dispatcher.attempts import Executor, Sent, claim
from oncebox_dispatcher.attempts.settlement import settlement_of
from oncebox_dispatcher.senders.base import Lease
from oncebox_dispatcher.tenants import Turn
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")


def freeze_in_mid_call(box, provider):
    """A dispatcher that has sent the effect and is stopped before it hears the answer."""
    provider.holding = True
    effect = box.record()
    frozen = box.spawn_dispatcher()
    until(lambda: provider.requests)
    frozen.send_signal(signal.SIGSTOP)
    provider.holding = False
    return effect, frozen


def test_a_lease_is_renewed_while_a_long_call_runs(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    provider.then(answer(delay=10))
    box.dispatch(lease_seconds=8)
    box.dispatch(lease_seconds=8)
    effect = box.settles(box.record())
    assert box.events(effect) == ["recorded", "claimed", "confirmed"]


def test_a_worker_under_the_dead_ones_name_does_not_renew_its_lease(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    effect, first = freeze_in_mid_call(box, provider)
    first.kill()
    name = box.history(effect)[-1].actor
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oncebox_dispatcher.attempts.worker_name", lambda: name)
        box.dispatch(lease_seconds=1)
    assert box.settles(effect).state == "in_doubt"
    assert (box.history(effect)[-1].event, box.history(effect)[-1].actor) == ("lease_lost", name)
    assert len(provider.requests) == 1


def test_recovery_that_saw_an_expired_lease_leaves_a_finished_effect_done(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    effect, frozen = freeze_in_mid_call(box, provider)
    (seen,) = until(lambda: box.outbox.database.run(queue.lock_expired, "charge", 10))
    frozen.send_signal(signal.SIGCONT)
    box.reaches(effect, "done")
    verdict = moves.Settlement.of(
        seen, "in_doubt", "lease_lost", "x", lease_id=seen.lease_id, doubt=True
    )
    assert box.outbox.database.run(move, [verdict], "recovery") == set()
    assert box.get(effect).state == "done"


def test_a_thawed_worker_changes_nothing_that_a_newer_attempt_wrote(box, provider):
    box.apply(charge=http_kind(timeout="5m"))
    provider.then(answer(body={"from": "first"}), answer(body={"from": "second"}))
    effect, frozen = freeze_in_mid_call(box, provider)
    box.dispatch()
    before = box.reaches(effect, "done")
    frozen.send_signal(signal.SIGCONT)
    until(lambda: "late_confirmed" in box.events(effect))
    assert box.get(effect) == before
    assert (before.result, len(provider.effects)) == ({"from": "second"}, 1)


def test_a_thawed_worker_cannot_settle_a_newer_attempt_that_is_running(box, provider):
    box.apply(charge=http_kind(timeout="5m"))
    provider.then(answer(400), answer(delay=200))
    effect, frozen = freeze_in_mid_call(box, provider)
    box.spawn_dispatcher(lease="5m")
    until(lambda: len(provider.requests) == 2)
    frozen.send_signal(signal.SIGCONT)
    until(lambda: "late_refused" in box.events(effect))
    assert (box.get(effect).state, box.get(effect).attempt) == ("running", 2)


def test_a_late_confirmation_settles_the_doubt_that_it_caused(box, provider):
    box.apply(charge=http_kind("at_most_once", timeout="5m"))
    effect, frozen = freeze_in_mid_call(box, provider)
    box.dispatch()
    box.reaches(effect, "in_doubt")
    frozen.send_signal(signal.SIGCONT)
    done = box.reaches(effect, "done")
    assert (done.result, done.possible_duplicate, len(provider.effects)) == ({"id": 1}, False, 1)


def test_a_late_report_after_not_sent_is_flagged_as_a_possible_duplicate(box, provider):
    box.apply(charge=http_kind("at_most_once", timeout="5m"))
    effect, frozen = freeze_in_mid_call(box, provider)
    box.dispatch()
    box.reaches(effect, "in_doubt")
    box.cli("resolve", effect.id, "--as", "not-sent")
    box.reaches(effect, "done")
    frozen.send_signal(signal.SIGCONT)
    until(lambda: box.get(effect).possible_duplicate)
    assert box.history(effect)[-1].detail["reply"]["body"] == {"id": 1}
    assert "may have happened twice" in box.cli("show", effect.id).out
    assert "1 possibly sent twice" in box.cli("report").out


def test_a_worker_that_cannot_be_sure_of_its_lease_does_not_call(box, provider, monkeypatch):
    box.apply(charge=http_kind("at_most_once", retry={"first": "9m"}))

    def as_if_frozen_since(lease_id, seconds, began):
        return Lease(lease_id, seconds, began - seconds)

    monkeypatch.setattr(claim, "Lease", as_if_frozen_since)
    effect = box.record()
    box.drain()
    assert (box.events(effect)[-1], provider.requests) == ("not_sent", [])


@pytest.mark.parametrize("offset", ["+10m", "-10m"])
def test_a_wrong_clock_takes_no_live_lease_and_keeps_schedules(box, provider, offset):
    provider.routes["/slow"] = answer(delay=200)
    box.apply(
        slow=http_kind(http={"url": "${PROVIDER_URL}/slow"}, timeout="5m"), charge=http_kind()
    )
    held = box.record("slow")
    healthy = box.spawn_dispatcher(lease="4m")
    until(lambda: provider.requests)
    healthy.kill()
    skewed = box.spawn_dispatcher(prefix=["faketime", "-f", offset])
    logged = datetime.fromisoformat(skewed.log.split('"timestamp": "')[1].split('"')[0])
    assert abs(logged - datetime.now(UTC)) > timedelta(minutes=8)
    later = box.record(key="later", run_at=datetime.now(UTC) + timedelta(minutes=5))
    soon = box.record(key="soon", run_at=datetime.now(UTC) + timedelta(seconds=2))
    assert box.settles(soon).finished_at >= box.get(soon).run_at
    time.sleep(1)  # Two more rounds of recovery.
    assert (box.events(held), box.events(later)) == (["recorded", "claimed"], ["recorded"])


def test_outcomes_that_meet_a_renewal_are_still_stored_together(box, provider):
    box.apply(charge=http_kind(slots=300))
    box.record_numbered("charge", 300)
    # A renewal keeps its rows locked, until the outcomes have been tried.
    (gate := box.connect(autocommit=True)).execute("SELECT pg_advisory_lock(1)")
    box.sql(
        """CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
           CREATE TRIGGER pause AFTER UPDATE ON oncebox.effect FOR EACH ROW
               WHEN (OLD.state = 'running' AND NEW.state = 'running') EXECUTE FUNCTION pause();
           CREATE SEQUENCE tries;
           CREATE FUNCTION count_try() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN PERFORM nextval(''public.tries''); RETURN NULL; END';
           CREATE TRIGGER count_try AFTER UPDATE OF reply ON oncebox.effect EXECUTE FUNCTION count_try()"""
    )

    async def wait_for(query):
        await asyncio.to_thread(until, lambda: box.value(query))

    async def settle_all_during_a_renewal():
        async with Executor(box.url, lease_seconds=8) as executor:
            calls = (await executor.claim(Turn(await executor.definition("charge")), 300)).calls
            await wait_for("SELECT count(*) FROM pg_locks WHERE objid = 1 AND NOT granted")
            settling = asyncio.gather(
                *(
                    executor.settle(Sent(each, settlement_of(each.attempt, Confirmed({}))))
                    for each in calls
                )
            )
            await wait_for("SELECT is_called FROM tries")
            gate.close()
            await settling

    asyncio.run(settle_all_during_a_renewal())
    assert box.counts() == {"done": 300}
    assert box.value("SELECT count(DISTINCT xmin::text) FROM oncebox.effect") == 1
