"""Browsers that are signed in to the console. Only the digests of their cookies are stored."""

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.access import tokens
from oncebox_core.store.access.callers import Caller

_LIVE = "FROM oncebox.session WHERE digest = :digest AND expires_at > clock_timestamp()"


def begin(tx: Transaction, digest: str, who: str | Caller, seconds: float) -> None:
    """`who` is a token's digest, or a person."""
    person = who if isinstance(who, Caller) else None
    tx.values(
        """WITH expired AS (DELETE FROM oncebox.session WHERE expires_at < now())
           INSERT INTO oncebox.session VALUES (
               :digest, now() + make_interval(secs => :seconds), :token, :actor,
               CAST(:roles AS text[]), CAST(:limits AS jsonb))""",
        digest=digest,
        limits=person and dumps(person.limits),
        seconds=seconds,
        token=None if person else who,
        actor=person and person.actor,
        roles=person and sorted(role.value for role in person.roles),
    )


def end(tx: Transaction, digest: str) -> None:
    tx.values("DELETE FROM oncebox.session WHERE digest = :digest", digest=digest)


def find_caller(tx: Transaction, digest: str) -> Caller | None:
    if token_digest := tx.value(f"SELECT token_digest {_LIVE}", digest=digest):
        return tokens.find_caller(tx, token_digest)
    return tx.object(
        Caller, f"SELECT actor, roles, coalesce(limits, '{{}}') AS limits {_LIVE}", digest=digest
    )
