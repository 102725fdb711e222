"""Which release of a dispatcher can read a kind.

A dispatcher refuses a kind with a key that it does not know, since ignoring the key could send
something wrong. Each announces its level, so that `apply` can say what it will leave to others.
"""

from typing import Any

# The keys that each level added, by the end of their path in a stored kind. 0.1.0 reads level 1.
ADDED = {
    2: (
        "plain",
        "fill_defaults",
        "lookup.complete",
        "oauth2.audience",
        "oauth2.params",
        "smtp.ehlo",
        "smtp.oauth2",
        "sql.where",
        "function",
        "mcp",
        "mcp_servers",
        "several",
        "may_correct",
        "similar",
        "per_tenant",
        "connection",
        "connections",
        "approvers_from",
        "limits.per",
        "after_several",
        "after_may_correct",
        "accepted",
        "lookup.failed",
        "policy.ask",
        "policy.delegates",
        "notify.on.cancelled",
        "notify.on.ended",
    ),
    3: ("each_call",),
}
LEVEL = max(ADDED)
_USERS_OWN = (
    "schema",
    "json",
    "form",
    "query",
    "params",
    "payload",
    "columns",
    "result",
    "arguments",
    "env",
)


def keys_beyond(level: int, definition: dict[str, Any]) -> list[str]:
    # A budget's limit could be only a number, and a limit's name stands in its path.
    if level < 2 and any(isinstance(each["limit"], str) for each in definition.get("budgets", [])):
        return ["an expression in budgets.limit"]
    definition = definition | {"limits": list(definition.get("shared_limits", {}).values())}
    newer = [key for added_in, keys in ADDED.items() if added_in > level for key in keys]
    paths = _paths(definition, "")
    return [key for key in newer if any(path.endswith(f".{key}") for path in paths)]


def _paths(section: Any, path: str) -> list[str]:
    if path.endswith(".notify.on"):
        return [f"{path}.{state}" for state in ([section] if isinstance(section, str) else section)]
    if isinstance(section, list):
        return [path, *(each for item in section for each in _paths(item, path))]
    if not isinstance(section, dict) or path.rpartition(".")[2] in _USERS_OWN:
        return [path]
    return [path, *(each for key in section for each in _paths(section[key], f"{path}.{key}"))]
