"""The links by which one approver decides one request, without signing in."""

import base64
import hmac
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from oncebox._jsontext import encode
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, WrongState
from oncebox.states import State
from oncebox_core.operations import retention
from oncebox_core.operations.approvals import has_approved
from oncebox_core.operations.rules import may_approve
from oncebox_core.people import person
from oncebox_core.store import catalogs
from oncebox_core.store.audit import history
from oncebox_core.store.effects import jobs, links
from oncebox_core.store.effects.jobs import Job

SECRET_VARIABLE, SHORTEST_SECRET = "ONCEBOX_LINK_SECRET", 32
LINK_TOKEN = re.compile(
    r"([1-9][0-9]{0,17})-([0-9]{1,9})-([0-9a-f]{16})-([A-Za-z0-9_-]{1,400})-([0-9a-f]{32})"
)


@dataclass(frozen=True, slots=True)
class Terms:
    """What a link is good for. `request` is the start of the request's digest."""

    id: int
    kind: str
    key: str
    revision: int
    request: str
    approver: str

    @classmethod
    def of(cls, job: Job, approver: str) -> "Terms":
        return cls(
            job.id,
            job.kind,
            job.key,
            job.revision,
            (job.verdict or {}).get("request", "")[:16],
            approver,
        )

    def signature(self, secret: str) -> str:
        signed = encode([self.id, self.kind, self.key, self.revision, self.request, self.approver])
        return hmac.digest(secret.encode(), signed, "sha256").hex()[:32]

    def token(self, secret: str) -> str:
        name = base64.urlsafe_b64encode(self.approver.encode()).decode().rstrip("=")
        return f"{self.id}-{self.revision}-{self.request}-{name}-{self.signature(secret)}"

    @property
    def actor(self) -> str:
        return f"link:{self.approver}"


def genuine_terms(tx: Transaction, token: str, secret: str) -> Terms:
    """An altered link learns nothing, not even whether there is such an effect."""
    if parts := LINK_TOKEN.fullmatch(token):
        with suppress(ValueError):
            approver = base64.urlsafe_b64decode(parts[4] + "==").decode()
            for effect_id, kind, key in links.once_numbered(tx, int(parts[1])):
                terms = Terms(int(parts[1]), kind, key, int(parts[2]), parts[3], approver)
                if hmac.compare_digest(terms.token(secret), token):
                    return replace(terms, id=effect_id)
    raise Forbidden(
        "This link is not one of ours, or a part of it was altered or cut off. Open it from the message again."
    )


def is_moot(tx: Transaction, ask: dict[str, Any]) -> bool:
    """Whether the request that an unsent link is for has been decided, or has changed."""
    job = jobs.read_job(tx, ask["terms"]["id"])
    return job.state != State.AWAITING_APPROVAL or job.revision != ask["terms"]["revision"]


def require_open(tx: Transaction, terms: Terms) -> None:
    """Say why a genuine link can no longer decide anything."""
    job, decision = (
        jobs.read_job(tx, terms.id),
        history.last_decisions(tx, [terms.id]).get(terms.id),
    )
    is_own = (
        decision and decision.event == "declined" and person(decision.actor) == person(terms.actor)
    )
    if is_own or has_approved(terms.actor, job.approvals):
        raise WrongState(
            f"This link is used: you have {'rejected' if is_own else 'approved'} this request."
        )
    if history.actors(tx, job.id, "expired") or _is_overdue(tx, job):
        raise WrongState("This link has expired with its request, which was not decided in time.")
    if job.state != State.AWAITING_APPROVAL:
        raise WrongState(
            f"This request no longer needs a decision. It is {job.state.replace('_', ' ')}."
        )
    if Terms.of(job, terms.approver) != terms or not may_approve(
        terms.actor, (job.verdict or {})["approvers"]
    ):
        raise WrongState(
            "This link is for an earlier version of the request, which has changed since. "
            "If the new one needs you, it comes with a link of its own."
        )


def _is_overdue(tx: Transaction, job: Job) -> bool:
    is_waiting = job.state == State.AWAITING_APPROVAL
    return (
        is_waiting
        and retention.expiry(job, catalogs.newest_kind(tx, job.kind).expires_after) is not None
    )
