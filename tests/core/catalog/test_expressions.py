from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oncebox.shared.schemas import Shape
from oncebox_core.catalog.cel import ExpressionError
from oncebox_core.catalog.expressions import Expression, Scope, Template

NUMBERS = st.one_of(
    st.integers(-(10**40), 10**40),
    st.integers(2**53 - 9, 2**64 + 9),
    st.builds(
        lambda n, places: Decimal(f"{n}e-{places}"),
        st.integers(-(10**27), 10**27),
        st.integers(0, 30),
    ),
)
PASSING = ["X", "[X][0]", "{'n': X}.n", "true ? X : 0", "[X].map(n, n)[0]"]
COMPUTING = ["X * 1.0", "X + 0.0", "double(X)", "string(X)", "math.greatest(X, X)"]
COMPUTING += ["double(X) * 2.0 / 2.0"]


def scope(**values):
    return Scope(values, Shape({}, [{}]), str)


@given(NUMBERS, st.sampled_from(["payload", "facts", "results"]))
def test_a_number_of_any_size_comes_out_exactly_or_not_at_all(number, variable):
    values = scope(**{variable: {"lines": [{"id": number}]}})
    for form in PASSING + COMPUTING:
        try:
            got = Expression(form.replace("X", f"{variable}.lines[0].id")).value(values)
        except ExpressionError:
            assert form in COMPUTING
        else:
            assert Decimal(got) == number, form


def test_long_numbers_compare_unless_doubles_could_not_tell():
    near = {"a": Decimal("0.1234567890123456789012"), "b": Decimal("0.1234567890123456789013")}
    assert Expression("payload.a < 0.2").holds(scope(payload={"a": near["a"]}))
    assert not Expression("payload.a == payload.b").holds(scope(payload=near))
    with pytest.raises(ExpressionError, match="would round"):
        Expression("payload.a < payload.b").holds(scope(payload=near))


UNIQUE = "L.all(a, L.exists_one(b, b == a))"


@pytest.mark.parametrize(
    ("source", "items", "expected"),
    [
        (UNIQUE, range(101), True),
        (UNIQUE, range(1000), True),
        (UNIQUE, [*range(300), 299], False),
        (f"[1, 2].exists(n, n == 2 && {UNIQUE})", range(150), True),
        ("L.all(a, a >= 0.0)", range(12_000), True),
        ("L.map(a, a * 2.0).filter(a, a > 2396.0)", range(1200), [2398]),
        ("L.map(a, a > 598.0, ').map(' + string(a))", range(600), [").map(599"]),
    ],
)
def test_loops_work_at_the_sizes_that_people_send(source, items, expected):
    expression = Expression(source.replace("L", "payload.items"))
    assert expression.value(scope(payload={"items": list(items)})) == expected


def test_the_limit_on_steps_names_itself():
    with pytest.raises(ExpressionError, match="more than a million steps"):
        Expression(UNIQUE.replace("L", "payload.i")).holds(scope(payload={"i": list(range(3000))}))


def test_an_optional_null_is_absent_only_where_null_cannot_be_used():
    nulls = scope(payload={"note": None, "address": None})
    for source in (
        "{{ payload.?note.orValue('-') }}.",
        "{{ payload.?address.?city.orValue('-') + '.' }}",
    ):
        assert Template(source).value(nulls) == "-."
    assert Template("{{ payload.?note.orValue('-') }}").value(nulls) is None
    with pytest.raises(ExpressionError, match="is null"):
        Template("Dear {{ payload.note }}").value(nulls)


@pytest.mark.parametrize(
    ("form", "number"),
    [
        ("int(double(X))", 1234567890123456789),
        ("double(X) * 2.0", 1234567890123456789),
        ("'%s'.format([X])", 12345678901234567890123),
        ("'EUR %s'.format([X])", 12345.67),
        ("minor_units(X, 2)", Decimal("1234567890123.456")),
    ],
)
def test_what_would_change_a_number_gives_no_value(form, number):
    with pytest.raises(ExpressionError):
        Expression(form.replace("X", "payload.n")).value(scope(payload={"n": number}))


def test_an_id_that_a_double_only_seems_to_hold_stays_exact():
    assert (
        Expression("int(payload.n)").value(scope(payload={"n": 1234567890123456800})) % 1000 == 800
    )


def test_a_long_list_can_be_mapped_to_timestamps():
    times = [f"{2600 - n}-01-01T00:00:00Z" for n in range(600)]
    first = Expression("payload.times.map(t, timestamp(t)).sort()[0]").value(
        scope(payload={"times": times})
    )
    assert first.startswith("2001-01-01")
