from pathlib import Path

import pytest

from tests.release.surface import breaks, surface

PINNED = sorted(Path(__file__).parent.glob("*/surface.txt"))


def test_everything_that_was_released_is_still_there(box):
    current = surface(box)
    assert PINNED
    for pinned in PINNED:
        assert breaks(pinned.read_text().splitlines(), current) == []


@pytest.mark.parametrize(
    ("current", "found"),
    [
        (["f", "f takes a", "f requires a", "f takes b", "g", "g requires c"], []),
        (["f", "f takes a"], []),
        (["f", "f requires a"], ["Gone: f takes a"]),
        (["f", "f takes a", "f takes b", "f requires b"], ["New: f requires b"]),
    ],
)
def test_additions_pass_but_removals_and_new_demands_do_not(current, found):
    assert breaks(["f", "f takes a", "f requires a"], current) == found
