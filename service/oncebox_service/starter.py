"""Each function here is a kind. Calling it records, and only a dispatcher runs its body."""

import oncebox


class Declined(Exception):
    """The provider said no, and did nothing."""


@oncebox.effect(repeat="at_most_once", bound=["customer_id"], refused=[Declined])
def refund(customer_id: str, charge: str, cents: int) -> dict[str, int]:
    """Refund part of a charge."""
    if cents > 5000:
        raise Declined("At most 5000 cents are left on this charge")
    print(f"Refunding {cents} cents of {charge} to {customer_id}")  # Call your provider here.
    return {"refunded": cents}
