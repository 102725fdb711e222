"""The faults. Each ends by itself, and many overlap."""

import signal
import time

from tests.chaos import catalog
from tests.chaos.failovers import fail_over_with_loss, switch_over_without_loss
from tests.chaos.provider import REMEMBERS_FOR


def kill_a_dispatcher(fleet, dice):
    dice.choice(fleet.connected_dispatchers).kill_one(dice)


def kill_an_agent(fleet, dice):
    dice.choice(fleet.agents).kill_one(dice)


def kill_a_caller_in_mid_call(fleet, dice):
    _await_a_hanging_call(fleet, catalog.IN_PLACE[:2])
    dice.choice(fleet.callers).kill_one(dice)


def kill_the_gateway_in_mid_call(fleet, dice):
    _await_a_hanging_call(fleet, catalog.IN_PLACE[2:])
    fleet.gateway.kill_one(dice)


def _await_a_hanging_call(fleet, kinds):
    fleet.provider.hang_next(kinds).wait(5)


def kill_the_archiver(fleet, dice):
    fleet.archiver.kill_one(dice)


def freeze_a_dispatcher_past_its_lease(fleet, dice):
    dice.choice(fleet.dispatchers).freeze(dice.uniform(catalog.LEASE + 1, catalog.LONGEST_FREEZE))


def crash_postgresql(fleet, dice):
    with fleet.one_at_a_time:
        fleet.cluster.stop(signal.SIGQUIT)
        fleet.cluster.start()


def lose_commit_acknowledgements(fleet, dice):
    """Of claims, of settlements, and of whatever an agent commits next."""
    dice.choice(fleet.dispatchers).link.drop_ack(dice.choice([b'"claimed"', b'"confirmed"']))
    dice.choice(fleet.agents).link.drop_ack(b"INSERT INTO decisions")


def cut_connections(fleet, dice):
    dice.choice(fleet.dispatchers + fleet.sources).link.cut()


def cut_a_dispatcher_off(fleet, dice):
    """It is left holding 429s, which it reports long after others have sent those effects."""
    fleet.provider.misbehave("throttle", 1.2)
    time.sleep(0.9)
    busiest = max(
        fleet.connected_dispatchers, key=lambda each: each.open_sockets(fleet.provider.port)
    )
    busiest.link.cut(REMEMBERS_FOR + 5)


def wipe_redis(fleet, dice):
    with fleet.one_at_a_time:
        fleet.redis.kill()
        time.sleep(dice.uniform(0, 1))
        fleet.redis.start()


def kill_a_relay(fleet, dice):
    dice.choice(fleet.relays).kill_one(dice)


def change_the_catalog(fleet, dice):
    with fleet.one_at_a_time:
        fleet.apply(edition=dice.randrange(10**6))


def kill_the_mcp_server(fleet, dice):
    fleet.tracker.kill_one(dice)


def move_the_tenants_accounts(fleet, dice):
    """It happens while calls are being repeated, under keys that the new accounts have never seen."""
    drop_replies(fleet, dice)
    time.sleep(0.3)
    with fleet.one_at_a_time:
        fleet.box.sql("UPDATE accounts SET account = account + 1")
        fleet.upheavals["accounts"].append(time.time())


def hang_the_provider(fleet, dice):
    fleet.provider.misbehave("hang", dice.uniform(0.3, 1))


def drop_replies(fleet, dice):
    fleet.provider.misbehave("drop", dice.uniform(0.3, 1))


def fail_the_provider(fleet, dice):
    fleet.provider.misbehave("fail", dice.uniform(0.3, 1))


def forget_keys(fleet, dice):
    fleet.provider.curse("forget", 10)


def refuse_repeats(fleet, dice):
    fleet.provider.curse("refuse", 10)


IN_EITHER_MODE = [
    *[kill_a_dispatcher] * 2,
    kill_an_agent,
    kill_a_caller_in_mid_call,
    kill_the_gateway_in_mid_call,
    kill_the_archiver,
    *[freeze_a_dispatcher_past_its_lease] * 2,
    crash_postgresql,
    lose_commit_acknowledgements,
    cut_connections,
    cut_a_dispatcher_off,
    change_the_catalog,
    hang_the_provider,
    drop_replies,
    fail_the_provider,
    forget_keys,
    refuse_repeats,
    kill_the_mcp_server,
    move_the_tenants_accounts,
    switch_over_without_loss,
    fail_over_with_loss,
]
BY_MODE = {"postgres": IN_EITHER_MODE, "dramatiq": [*IN_EITHER_MODE, wipe_redis, kill_a_relay]}


def schedule(deck, count, dice):
    """Shuffled decks, so that even a short run has every fault."""

    return [fault for _ in range(0, count, len(deck)) for fault in dice.sample(deck, len(deck))][
        :count
    ]
