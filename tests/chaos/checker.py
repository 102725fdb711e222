"""Compare what happened at the providers with what the agents committed and people decided.

It imports nothing, so it can share no mistake with the product.
"""

REVIEW_ABOVE, DENY_ABOVE = 900, 990
ENDED = ("done", "rejected", "cancelled")


def check(*, committed, acknowledged, notes, ledger, changed_requests, states):
    """Returns the violations, each as a name and what it is about.

    `committed` maps each event to its payloads by kind, from the agents' own table. `ledger` has the
    providers' entries in order. `states` has what the outbox itself says, by kind and key.
    """
    found = [
        ("acknowledged but not committed", key) for key in acknowledged if key not in committed
    ]
    found += [("changed under one key", (each["kind"], each["key"])) for each in changed_requests]
    wanted = {
        (kind, key): payload
        for key, effects in committed.items()
        for kind, payload in effects.items()
    }
    entries, decided = _by_effect(ledger), _by_effect(notes)
    found += [("sent but never committed", effect) for effect in entries if effect not in wanted]
    found += [("stored but never committed", effect) for effect in states if effect not in wanted]
    for effect, payload in wanted.items():
        faults = _faults(
            effect[0], payload, entries.get(effect, []), decided.get(effect, []), states.get(effect)
        )
        found += [(fault, effect) for fault in faults]
    return found + _out_of_order(ledger, wanted)


def _by_effect(rows):
    grouped = {}
    for row in rows:
        grouped.setdefault((row["kind"], row["key"]), []).append(row)
    return grouped


def _faults(kind, payload, entries, notes, state):
    verbs = {note["verb"] for note in notes}
    approvals = [note for note in notes if note["verb"] == "approve"]
    amount = approvals[-1]["amount"] if approvals else payload["amount"]
    is_refused = kind == "purchase" and (payload["amount"] > DENY_ABOVE or "reject" in verbs)
    if len(entries) > 1 and kind != "profile":  # Which is an upsert.
        yield "duplicate"
    if any(entry["amount"] != amount for entry in entries):
        yield "wrong amount"
    if entries and is_refused:
        yield "sent though rejected"
    needs_approval = kind == "purchase" and payload["amount"] > REVIEW_ABOVE
    if entries and needs_approval and not any(note["at"] < entries[0]["at"] for note in approvals):
        yield "sent unapproved"
    if not (entries or is_refused or ("cancel" in verbs and state == "cancelled")):
        yield "lost"
    if state not in ENDED:
        yield "unsettled"
    elif (state == "done") != bool(entries):
        yield "misreported"


def _out_of_order(ledger, wanted):
    found, charged, latest = [], set(), {}
    for entry in ledger:
        kind, key = effect = entry["kind"], entry["key"]
        if kind == "charge":
            charged.add(key)
        elif kind == "receipt" and key not in charged:
            found.append(("sent before its predecessor", effect))
        elif kind == "refund" and effect in wanted:
            account, number = wanted[effect]["account"], wanted[effect]["number"]
            if number < latest.get(account, -1):
                found.append(("out of order in its subject", effect))
            latest[account] = max(number, latest.get(account, -1))
    return found
