"""Put an approver's link in the call that asks them. It exists only in that call."""

import msgspec

from oncebox._jsontext import encode, loads_exact
from oncebox_core import public_url
from oncebox_core.catalog.expressions.scope import replaced
from oncebox_core.operations.approval_links import SECRET_VARIABLE, SHORTEST_SECRET, Terms
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outcomes import Hold


def with_link(attempt: Attempt) -> Attempt:
    """Raises `Hold`. The provider key is chosen before this, since that is stored."""
    job, secrets = attempt.job, attempt.secrets
    if job.ask is None:
        return attempt
    if attempt.kind.sql:
        raise Hold(
            "It carries an approver's link, which must not be stored in a table. Mend the catalog."
        )
    secret, base = secrets.reveal(SECRET_VARIABLE), public_url.public_url()
    if len(secret) < SHORTEST_SECRET:
        raise Hold(
            f"{SECRET_VARIABLE} must have {SHORTEST_SECRET} characters or more. Set a longer one."
        )
    if not base.startswith(("http://", "https://")):
        raise Hold(
            f"{public_url.VARIABLE} must be the console's address. Set it where dispatchers run."
        )
    terms = Terms(**job.ask["terms"])
    secrets.hide(terms.signature(secret))
    texts = {job.ask["marker"]: f"{base}/approve/{terms.token(secret)}"}
    payload = msgspec.Raw(encode(replaced(loads_exact(job.payload), texts)))
    scope = attempt.scope.plus(payload=replaced(attempt.scope.values["payload"], texts))
    return msgspec.structs.replace(
        attempt, job=msgspec.structs.replace(job, payload=payload), scope=scope
    )
