"""The shops that the desk answers for. A real product would keep these in a table."""

SHOPS = {
    "teapots": {"daily_cents": 50_000, "managers": ["teapots-manager"]},
    "lamps": {"daily_cents": 10_000, "managers": ["lamps-manager"]},
    "stamps": {"daily_cents": 1_000, "managers": ["stamps-owner"]},
}


def account(params):
    name = f"{params['tenant']}-desk"
    return {"account": name, "token": f"token-of-{name}"} if params["tenant"] in SHOPS else None


def terms(params):
    return SHOPS.get(params["shop"])
