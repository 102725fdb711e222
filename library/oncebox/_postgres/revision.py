"""Check that the database has the schema that this release needs."""

from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, SchemaOutdated

NEEDED_REVISION = "0013"

# Asks the system catalogs, since calling a missing function would abort the transaction.
_MAY_ASK = """
SELECT has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE')
FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
WHERE n.nspname = 'oncebox' AND p.proname = :function
"""


def require_schema(tx: Transaction) -> None:
    """A newer schema passes, unless it turns this release away itself."""
    if (found := schema_revision(tx)) < NEEDED_REVISION:
        raise SchemaOutdated(
            f"The outbox schema is at revision {found}; this release needs {NEEDED_REVISION}. "
            "Run `oncebox migrate`, then start this process again."
        )


def schema_revision(tx: Transaction) -> str:
    for function, arguments in (("revision_for", f"'{NEEDED_REVISION}'"), ("schema_revision", "")):
        if (may_ask := tx.value(_MAY_ASK, function=function)) is None:
            continue
        if not may_ask:
            role = tx.value("SELECT current_user::text")
            raise Forbidden(f"The role {role} may not use the outbox. Run `oncebox grant {role}`.")
        return str(tx.value(f"SELECT oncebox.{function}({arguments})"))
    raise SchemaOutdated("This database has no outbox yet. Run `oncebox migrate`.")
