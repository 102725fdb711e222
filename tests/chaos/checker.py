"""Compare what happened at the providers with what the agents committed and people decided.

It imports nothing, so it can share no mistake with the product.
"""

REVIEW_ABOVE, DENY_ABOVE = 900, 990
REFUSED_ABOVE, CORRECTED_CREDIT = 5000, 901
ENDED = ("done", "rejected", "cancelled")
# Where the provider has a key or a lookup, only these stated limits may leave doubt to a person.
STATED_LIMITS = (
    "may forget the key",
    "answered 402",
    "answered 403",
    "Its credentials have changed",
    "its request has changed",
    "The database went back",
)


def check(*, committed, corrected, acknowledged, notes, ledger, changed_requests, states):
    """Returns the violations, each as a name and what it is about.

    `committed` maps each event to its payloads by kind, from the agents' own table. `corrected` has the
    events whose credit an agent corrected. `ledger` has the providers'
    entries in order. `states` has what the outbox itself says, by kind and key.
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
    entries, decided, states = _by_effect(ledger), _by_effect(notes), dict(states)
    for kind, key in decided.keys() & entries.keys():
        if any(note["verb"] == "undo" for note in decided[kind, key]):
            wanted["release", key] = wanted.get((kind, key), {"amount": None})
    for kind, key in entries:
        if kind != "seat":
            continue
        notice, is_undone = ("notice", key), ("release", key) in wanted
        # An undo stops the notice that a seat is booked, unless that has gone out already.
        if is_undone and notice not in entries and states.get(notice) in (None, "cancelled"):
            states.pop(notice, None)
            continue
        wanted[notice] = wanted.get((kind, key), {"amount": None})
        if is_undone:
            decided.setdefault(notice, []).append({"verb": "undo"})
            # A failover can forget a notice that was sent, and an undone seat does not record it again.
            states.setdefault(notice, "done")
    for (kind, key), payload in wanted.items():
        # A failover can forget a correction that was sent.
        is_put_right = key in corrected or (kind, key) in entries
        if payload["amount"] and payload["amount"] > REFUSED_ABOVE and is_put_right:
            wanted[kind, key] = payload | {"amount": CORRECTED_CREDIT}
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
    if payload["amount"] and payload["amount"] > REFUSED_ABOVE:
        yield from ["unsettled"] * (state != "failed")
        return
    if len(entries) > 1 and kind != "profile":  # Which is an upsert.
        yield "duplicate"
    if any(entry["amount"] != amount for entry in entries):
        yield "wrong amount"
    if "tenant" in payload and any(e["token"] != f"token-of-{payload['tenant']}" for e in entries):
        yield "sent as another tenant"
    # A receipt has neither key nor lookup, and an effect that was undone may not be repeated.
    is_excused = kind == "receipt" or "undo" in verbs
    reasons = [note["why"] for note in notes if note["verb"] == "resolve" and not is_excused]
    if any(not any(limit in why for limit in STATED_LIMITS) for why in reasons):
        yield "left to a person"
    if entries and is_refused:
        yield "sent though rejected"
    if entries and "stopped" in verbs:
        yield "sent though cancelled"
    needs_approval = kind == "purchase" and payload["amount"] > REVIEW_ABOVE
    if entries and needs_approval and not any(note["at"] < entries[0]["at"] for note in approvals):
        yield "sent unapproved"
    if not (entries or is_refused or (verbs & {"cancel", "undo"} and state == "cancelled")):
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
