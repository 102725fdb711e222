"""The shops that the desk answers for. A real product would keep these in a table."""

SHOPS = {
    "teapots": {"daily_cents": 50_000, "managers": ["manager@teapots.example"]},
    "lamps": {"daily_cents": 10_000, "managers": ["manager@lamps.example"]},
    "stamps": {"daily_cents": 1_000, "managers": ["owner@stamps.example"]},
}


def account(params):
    name = f"{params['tenant']}-desk"
    login = {"account": name, "token": f"token-of-{name}", "signing": f"whsec_of-{name}"}
    return login if params["tenant"] in SHOPS else None


def terms(params):
    return SHOPS.get(params["shop"])
