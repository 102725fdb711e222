"""Kinds with tenants, whose accounts are in a table."""

from tests.support.kinds import KEYED, http_kind, kind

HELPDESK = {
    "sql": "select host, account, token from accounts where tenant = :tenant",
    "params": {"tenant": "{{ tenant }}"},
    "secret": ["token"],
    "hosts": ["127.0.0.1"],
}
CONNECTED = {
    "url": "http://{{ connection.host }}/{{ connection.account }}/replies",
    "headers": {"Authorization": "Bearer {{ connection.token }}", "X-Key": "{{ key }}"},
}


def tenant_kind(repeat=KEYED, http=(), **keys):
    return http_kind(
        repeat, {"headers": {"X-Key": "{{ key }}"}} | dict(http), per_tenant=True, **keys
    )


def tenant_function_kind(**keys):
    return kind("at_most_once", python="sdk:send", per_tenant=True, **keys)


def connected_kind(repeat=KEYED, http=(), **keys):
    return tenant_kind(repeat, CONNECTED | dict(http), connection="helpdesk", **keys)


def open_accounts(box, provider, *tenants):
    box.sql(
        "CREATE TABLE IF NOT EXISTS accounts (tenant text, host text, account text, token text)"
    )
    box.sql(
        "INSERT INTO accounts SELECT t, %s, t, 'token-of-' || t || '-1' FROM unnest(%s::text[]) t",
        f"127.0.0.1:{provider.port}",
        list(tenants),
    )


def record_for_each(box, kind, tenants, count=1):
    box.sql(
        """SELECT count(*) FROM unnest(%s::text[]) t, generate_series(1, %s) n,
           oncebox.record(%s, 'K-' || n, jsonb_build_object('n', n), tenant => t)""",
        list(tenants),
        count,
        kind,
    )


def keys_sent(provider):
    return sorted(effect.headers["x-key"] for effect in provider.effects)
