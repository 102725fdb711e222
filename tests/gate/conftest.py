import pytest

from tests.support.kinds import purchase_kind


@pytest.fixture
def shop(box, provider):
    """A purchase order under 10,000 from an active supplier is allowed. Others are reviewed."""
    box.sql(
        """CREATE TABLE suppliers (id text, active boolean, price numeric);
           INSERT INTO suppliers VALUES ('SUP-42', true, 38)"""
    )
    box.apply(order=purchase_kind())
    return box
