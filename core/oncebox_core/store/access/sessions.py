"""Browsers that are signed in to the console. Only the digests of their cookies are stored."""

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.access import tokens
from oncebox_core.store.access.callers import Caller

_LIVE = f"FROM oncebox.session WHERE {tokens.HAS_DIGEST} AND expires_at > clock_timestamp()"


def begin(tx: Transaction, digest: str, who: str | Caller, seconds: float) -> None:
    """`who` is a token's digest, or a person."""
    person = who if isinstance(who, Caller) else None
    token = (
        None
        if person
        else tx.value(f"SELECT digest FROM oncebox.token WHERE {tokens.HAS_DIGEST}", digest=who)
    )
    is_limited = bool(person.limits) if person else token != who
    tx.values(
        """WITH expired AS (DELETE FROM oncebox.session WHERE expires_at < now())
           INSERT INTO oncebox.session VALUES (
               :digest, now() + make_interval(secs => :seconds), :token, :actor,
               CAST(:roles AS text[]), CAST(:limits AS jsonb))""",
        digest=tokens.LIMITED + digest if is_limited else digest,
        limits=person and dumps(person.limits),
        seconds=seconds,
        token=token,
        actor=person and person.actor,
        roles=person and sorted(role.value for role in person.roles),
    )


def end(tx: Transaction, digest: str) -> None:
    tx.values(f"DELETE FROM oncebox.session WHERE {tokens.HAS_DIGEST}", digest=digest)


def find_caller(tx: Transaction, digest: str) -> Caller | None:
    if token_digest := tx.value(f"SELECT token_digest {_LIVE}", digest=digest):
        return tokens.find_caller(tx, token_digest)
    return tx.object(
        Caller, f"SELECT actor, roles, coalesce(limits, '{{}}') AS limits {_LIVE}", digest=digest
    )
