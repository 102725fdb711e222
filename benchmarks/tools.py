"""The decorated functions that `call` measures. Each returns at once."""

import oncebox


@oncebox.effect(repeat="at_most_once")
def charge(amount: int) -> dict:
    return {"amount": amount}


@oncebox.effect(repeat="at_most_once")
async def charge_async(amount: int) -> dict:
    return {"amount": amount}
