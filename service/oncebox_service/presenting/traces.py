"""A run's trace, as a table for the terminal."""

from typing import Any

from oncebox._jsontext import dumps
from oncebox_service.presenting.terminal import print_table
from oncebox_service.presenting.words import counted


def print_trace(found: dict[str, Any]) -> None:
    rows = [("Run", found["run_id"]), ("Workflow", found["workflow"])]
    rows += [("Tools used", ", ".join(found["tools_used"])), ("Cost", found["cost"])]
    rows += [("Note", dumps(note)) for note in found["notes"]]
    for effect in found["effects"]:
        decision, policy, approval = (
            effect["decision"],
            effect["policy_applied"],
            effect["approval"],
        )
        execution = effect["execution"]
        rows += [
            (f"Effect {effect['id']}", f"{decision['action']}, {effect['state']}"),
            ("  decision", dumps(decision["asked"])),
            ("  stands", decision["payload"] != decision["asked"] and dumps(decision["payload"])),
            *(("  recommended", dumps(each)) for each in decision["recommendations"]),
        ]
        if policy:
            rule = f"by {policy['rule']}" if policy["rule"] else "by no rule"
            rows += [
                (
                    "  policy",
                    f"{policy['decision']} {rule}, catalog version {policy['catalog_version']}",
                )
            ]
            rows += [("  facts", policy["facts"] and dumps(policy["facts"]))]
        rows += [
            ("  approved", f"by {a['by']} at {a['at']}")
            for a in (approval or {}).get("approvals", [])
        ]
        tries = counted(execution["attempts"], "attempt")
        rows += [
            (
                "  execution",
                f"{execution['idempotency_key']}, {tries}, result {dumps(execution['result'])}",
            )
        ]
    print_table((), [row for row in rows if row[1]])
