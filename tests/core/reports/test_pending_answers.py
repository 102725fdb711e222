import pytest

from oncebox_dispatcher.sources.base import is_empty


@pytest.mark.parametrize(
    "answer",
    [
        None,
        [],
        {},
        {"payouts": []},
        {"count": 0},
        {"found": False},
        {"data": None},
        {"object": "list", "data": []},
    ],
    ids=str,
)
def test_an_answer_with_no_hit_is_empty(answer):
    assert is_empty(answer)


@pytest.mark.parametrize(
    "answer",
    [
        {"hits": [{"ended": False}]},
        [{"paid": False}],
        {"paid": False},
        {"paid_at": None},
        {"data": {"sent": 0}},
    ],
    ids=str,
)
def test_a_hit_is_one_though_all_its_fields_are_false(answer):
    assert not is_empty(answer)
