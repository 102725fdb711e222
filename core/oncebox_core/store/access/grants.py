"""Let a database role record and read kinds, with no right on any table."""

from collections.abc import Sequence

from oncebox._limits import checked_name
from oncebox._postgres.transactions import Transaction
from oncebox.errors import NotFound
from oncebox_core.store.kinds import require_kind

_FUNCTIONS = """oncebox.record, oncebox.record_many, oncebox.decide, oncebox.decision,
    oncebox.try_record, oncebox.try_record_all, oncebox.try_decide, oncebox.try_note,
    oncebox.cancel, oncebox.reschedule, oncebox.try_amend, oncebox.is_open_refusal,
    oncebox.effect_at_rest, oncebox.gateway_for, oncebox.window_key, oncebox.effect_soon_at_rest,
    oncebox.may_use, oncebox.schema_revision"""


def grant(tx: Transaction, role: str, kinds: Sequence[str] = ()) -> None:
    """With no kinds, the grant covers every kind, now and later."""
    quoted = _quoted_role(tx, role)
    # Identifiers cannot be bound, so the server composes these from a setting.
    tx.values("SELECT set_config('oncebox.grantee', :role, true)", role=quoted)
    tx.values(
        f"""DO $$ BEGIN EXECUTE format(
                'GRANT USAGE ON SCHEMA oncebox TO %1$s;
                 GRANT SELECT ON oncebox.effects, oncebox.kinds TO %1$s;
                 GRANT EXECUTE ON FUNCTION {_FUNCTIONS} TO %1$s',
                current_setting('oncebox.grantee'));
            END $$"""
    )
    for kind in [require_kind(tx, kind) for kind in kinds] if kinds else (None,):
        tx.values(
            "INSERT INTO oncebox.role_grant VALUES (:role, :kind) ON CONFLICT DO NOTHING",
            role=role,
            kind=kind,
        )


def revoke(tx: Transaction, role: str, kinds: Sequence[str] = ()) -> None:
    """With no kinds, every grant of the role goes."""
    if not granted_kinds(tx, role):  # A role that has been dropped may still have grants.
        _quoted_role(tx, role)
    tx.values(
        """DELETE FROM oncebox.role_grant WHERE role = :role
           AND (CAST(:kinds AS text[]) = '{}' OR kind = ANY (CAST(:kinds AS text[])))""",
        role=role,
        kinds=[require_kind(tx, kind) for kind in kinds],
    )


def granted_kinds(tx: Transaction, role: str) -> list[str | None]:
    """Returns the role's kinds. A None among them stands for every kind."""
    return tx.values(
        "SELECT kind FROM oncebox.role_grant WHERE role = :role ORDER BY kind",
        role=checked_name("role", role),
    )


def can_bypass(tx: Transaction, role: str) -> bool:
    """Whether the role can write to the outbox's tables by some other right."""
    return bool(
        tx.value(
            """SELECT bool_or(has_table_privilege(:role, oid, 'INSERT, UPDATE, DELETE'))
               FROM pg_class WHERE relnamespace = 'oncebox'::regnamespace AND relkind = 'r'""",
            role=role,
        )
    )


def _quoted_role(tx: Transaction, role: str) -> str:
    quoted: str | None = tx.value(
        "SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = :role",
        role=checked_name("role", role),
    )
    if quoted is None:
        raise NotFound(f"The database has no role {role}. Create it first, with CREATE ROLE.")
    return quoted
