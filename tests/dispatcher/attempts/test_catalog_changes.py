import psycopg
import pytest

import oncebox
from tests.support.http_provider import answer
from tests.support.kinds import CHARGE_SCHEMA, http_kind
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("mode_if_thorough")


def at(path, **keys):
    return http_kind(http={"url": f"${{PROVIDER_URL}}{path}", "json": {"v": path}}, **keys)


@pytest.mark.parametrize(("status", "second"), [(429, "/new"), (500, "/old")])
def test_an_effect_follows_the_catalog_until_it_may_have_been_sent(box, provider, status, second):
    box.apply(charge=at("/old"))
    provider.then(answer(status, headers={"Retry-After": 600}))
    effect = box.record()
    box.dispatch()
    box.reaches(effect, "ready")
    box.apply("another-namespace", charge=at("/new"))
    box.sql("UPDATE oncebox.effect SET due_at = now()")
    box.reaches(effect, "done")
    first, again = provider.requests
    assert (again.target, again.json) == (second, {"v": second})
    assert (again.key == first.key) == (second == "/old")


def test_a_stricter_schema_rejects_what_was_not_sent(box, provider):
    box.apply(charge=http_kind())
    effect = box.record(payload={"amount": -5})
    box.apply(charge=http_kind(schema=CHARGE_SCHEMA))
    box.drain()
    assert (box.get(effect).state, provider.requests) == ("rejected", [])


def test_a_removed_kind_holds_its_effects_until_it_returns(box, provider):
    box.apply(charge=http_kind())
    effect = box.record()
    assert box.apply(other=http_kind()).removed == ["charge"]
    box.drain()
    assert "no longer in the catalog" in box.get(effect).reason
    box.apply(charge=http_kind())
    box.drain()
    assert (box.get(effect).state, len(provider.requests)) == ("done", 1)


def test_a_missing_variable_holds_an_effect_and_uses_no_attempt(box, provider, monkeypatch):
    box.apply(charge=http_kind(http={"headers": {"Authorization": "Bearer ${LATE_TOKEN}"}}))
    effect = box.record()
    box.drain()
    box.drain()
    held = box.get(effect)
    assert (held.state, held.attempt, box.events(effect)) == ("waiting", 0, ["recorded", "held"])
    assert "${LATE_TOKEN} is not set" in held.reason
    monkeypatch.setenv("LATE_TOKEN", "t")
    box.drain()
    assert box.get(effect).state == "done"


def test_a_template_that_fails_holds_the_effect_until_the_catalog_is_mended(box, provider):
    box.apply(charge=http_kind(http={"json": {"note": "{{ payload.note }}"}}))
    effect = box.record()
    box.dispatch()
    assert "`payload.note` failed" in box.reaches(effect, "waiting").reason
    box.apply(charge=http_kind(http={"json": {"note": "{{ payload.?note.orValue(null) }}"}}))
    until(lambda: provider.requests)
    assert provider.requests[0].json == {"note": None}


def test_a_definition_from_a_newer_release_stops_the_dispatcher(box, provider):
    box.apply(charge=http_kind(), other=http_kind())
    box.sql(
        """UPDATE oncebox.kind_version SET definition = (definition::jsonb || '{"new_key": 1}')::json
           WHERE kind = 'charge'"""
    )
    effects = [box.record("charge"), box.record("other")]
    with pytest.raises(oncebox.CatalogError, match="charge needs a newer Oncebox"):
        box.drain()
    assert ({box.get(effect).state for effect in effects}, provider.requests) == ({"proposed"}, [])


def test_apply_makes_a_version_only_for_a_change(box):
    assert box.apply(charge=http_kind()).version == 1
    assert box.apply(charge=http_kind()).is_new is False
    applied = box.apply(charge=http_kind(), other=http_kind())
    assert (applied.version, applied.added, applied.changed) == (2, ["other"], [])
    assert box.sql("SELECT name, version FROM oncebox.kinds ORDER BY 1") == [
        ("charge", 1),
        ("other", 2),
    ]


def test_one_per_cannot_change_once_the_kind_has_effects(box):
    box.apply(charge=http_kind())
    box.apply(charge=http_kind(one_per=["amount"]))
    box.record()
    box.apply(other=http_kind())
    with pytest.raises(oncebox.CatalogError, match="one_per of charge cannot change"):
        box.apply(charge=http_kind())


@pytest.mark.parametrize(
    "expression",
    ["{'a': 1, 'b': payload.?amount}", "dyn(payload.?amount)", "[1.0 / 0.0]", "'\\u0000'"],
)
def test_an_expression_with_no_json_value_costs_only_its_own_effect(box, provider, expression):
    template = f"{{{{ {expression} }}}}"
    box.apply(before=http_kind(http={"json": template}), after=http_kind(result=template, slots=1))
    effects = [box.record("before"), box.record("after", "A"), box.record("after", "B")]
    assert box.spawn("dispatch", "--until-idle").wait() == 0
    assert [box.get(effect).state for effect in effects[1:]] == ["done", "done"]
    assert (box.get(effects[0]).attempt, len(provider.requests)) == (0, 2)


def test_a_payload_that_a_mistaken_catalog_rejected_is_heard_again(box, provider):
    box.apply(charge=http_kind())
    effect = box.record()
    box.apply(charge=http_kind(schema={"required": ["oops"]}))
    box.drain()
    assert box.record().outcome == "duplicate"
    box.apply(charge=http_kind())
    assert box.record().outcome == "replaced"
    box.drain()
    assert (box.get(effect).state, len(provider.requests)) == ("done", 1)


def test_an_old_snapshot_cannot_record_under_the_old_one_per(box):
    box.apply(charge=http_kind(), other=http_kind())
    connection = box.connect()
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.execute("SELECT 1")
    box.apply(charge=http_kind(one_per=["amount"]), other=http_kind(slots=1))
    assert box.outbox.record(connection, "other", "E", {}).created
    with pytest.raises(psycopg.errors.SerializationFailure):
        box.outbox.record(connection, "charge", "E", {"amount": 5})


def test_what_is_gated_again_keeps_its_place(box, provider):
    """At the back of the queue, it could be stale again by its turn, and so for ever."""
    allow = [{"name": "all", "then": "allow"}]
    box.apply(charge=http_kind(policy=allow, slots=1))
    box.record_numbered("charge", 60)
    provider.holding = True
    first = box.dispatch()
    until(lambda: box.counts() == {"running": 1, "ready": 59}, box.counts)
    box.cli("pause", "charge")
    provider.holding = False
    first.stop()
    box.apply(charge=http_kind(policy=allow, slots=1, timeout="20s"))
    box.cli("resume", "charge")
    box.drain()
    assert provider.numbers() == list(range(1, 61))
    events = box.value("SELECT array_agg(event ORDER BY id) FROM oncebox.history")
    after_the_change = events[events.index("regated") :]
    after_passing = after_the_change[after_the_change.index("allowed") :]
    assert after_passing[: after_passing.index("claimed")].count("regated") <= 2


def make_unreadable(box, name):
    """As a newer release's `apply` would."""
    box.sql(
        """WITH next AS (INSERT INTO oncebox.catalog SELECT max(version) + 1, '{}', now(), 'newer'
                         FROM oncebox.catalog RETURNING version),
           stored AS (INSERT INTO oncebox.kind_version
                      SELECT kind, next.version, definition::jsonb || '{"novel": 1}'
                      FROM oncebox.kind_version, next WHERE kind = %s)
           UPDATE oncebox.kind SET version = next.version FROM next WHERE name = %s""",
        name,
        name,
    )


@pytest.mark.parametrize("unreadable", ["charge", "tell"])
def test_a_dispatcher_that_cannot_read_the_catalog_finishes_its_calls_and_says_why(
    box, provider, unreadable
):
    notify = [{"on": "done", "kind": "tell"}]
    box.apply(charge=http_kind("at_most_once", notify=notify), tell=http_kind())
    provider.holding = True
    effect, dispatcher = box.record(), box.spawn_dispatcher()
    until(lambda: provider.requests)
    make_unreadable(box, unreadable)
    dispatcher.await_log("stopping once")
    provider.holding = False
    dispatcher.await_log("needs a newer Oncebox")
    assert (box.get(effect).state, len(provider.requests)) == ("done", 1)
