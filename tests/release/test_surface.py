from pathlib import Path

import pytest

from tests.release.surface import breaks, surface

PINNED = sorted(Path(__file__).parent.glob("*/surface.txt"))
# CHANGELOG.md has the upgrade step for each of these.
MEANT = (".tools defaults wait to 5.0",)


def test_everything_that_a_release_documented_is_still_there(box):
    current = surface(box)
    assert PINNED
    for pinned in PINNED:
        found = breaks(pinned.read_text().splitlines(), current)
        assert "\n".join(line for line in found if not line.endswith(MEANT)) == ""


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
