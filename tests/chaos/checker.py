"""Compare what happened at the providers with what the agents committed and people decided.

It imports nothing, so it can share no mistake with the product.
"""

REVIEW_ABOVE, DENY_ABOVE = 900, 990
REFUSED_ABOVE, CORRECTED_CREDIT = 5000, 901
ENDED = ("done", "rejected", "cancelled")
# The campaign's key window, less a lease, a timeout and the longest pause before a retry.
REPEATED_FOR = 7 - 2 - 1.5 - 1
WITH_NEITHER_KEY_NOR_LOOKUP = ("receipt", "letter", "voucher", "upgrade", "labels_label")
WITH_LOOKUP = ("text", "payout", "ticket", "coupon", "credit")
ASKED_BY_A_MODEL = ("payback", "goodwill", "voucher", "upgrade", "labels_label")


def check(
    *,
    committed,
    corrected,
    acknowledged,
    told,
    notes,
    ledger,
    changed_requests,
    refused,
    upheavals,
    states,
):
    """Returns the violations, each as a name and what it is about.

    `committed` maps each event to its payloads by kind, from the agents' own table. `corrected` has the
    events whose credit an agent corrected. `told` has the models' calls with their answers. `ledger` has
    the providers' entries in order, and `refused` what they turned down. `states` has what the outbox
    itself says, by kind and key.
    """
    found = [
        ("acknowledged but not committed", key) for key in acknowledged if key not in committed
    ]
    found += [("changed under one key", (each["kind"], each["key"])) for each in changed_requests]
    undone = {note["key"] for note in notes if note["verb"] == "undo"}
    found += [
        ("needless hold", (note["kind"], note["key"]))
        for note in notes
        if note["verb"] == "resolve"
        and note["key"] not in undone
        and not _needed_a_person(note, refused, upheavals)
    ]
    found += _faults_of_messages(told, ledger, notes, states)
    ledger = [entry for entry in ledger if entry["kind"] not in ASKED_BY_A_MODEL]
    states = {name: state for name, state in states.items() if name[0] not in ASKED_BY_A_MODEL}
    wanted = {
        (kind, key): payload
        for key, effects in committed.items()
        for kind, payload in effects.items()
    }
    entries, decided = _by_effect(ledger), _by_effect(notes)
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


def _needed_a_person(note, refused, upheavals):
    """Whether a stated limit applies. Each must show in what the campaign itself did, or in the time."""
    events = {event for event, _ in note["trail"]}
    first_claim = min((at for event, at in note["trail"] if event == "claimed"), default=0)

    def came(upheaval, after):
        return any(at > after for at in upheavals[upheaval])

    if note["kind"] in WITH_NEITHER_KEY_NOR_LOOKUP or ("rewound" in events and came("failover", 0)):
        return True
    if note["kind"] in WITH_LOOKUP:
        return came("catalog", first_claim)
    # A tenant's account is kept in memory for a second.
    has_moved = "account_changed" in events and came("accounts", first_claim - 2)
    is_late = note["since"] - first_claim >= REPEATED_FOR and first_claim
    return is_late or has_moved or (note["kind"], note["key"]) in refused


def _faults_of_messages(told, ledger, notes, states):
    """Two executions race for each message. An order is settled once, and no answer is untrue."""
    entries, orders, asked = {}, {}, {}
    for entry in ledger:
        entries.setdefault(entry["key"], []).append((entry["kind"], entry["amount"]))
    for call in told:
        orders.setdefault(call["key"], []).append(call)
        asked.setdefault(call["message"], set()).add(call["plan"])
    with_refusals = {call["message"] for call in told if call["amount"] > REFUSED_ABOVE}
    # The review of a stopped call follows from the stop, so it cannot excuse it.
    touched = {note["key"].rpartition("-")[0] for note in notes if not note.get("was_stopped")}
    for order, calls in orders.items():
        sent, message = entries.get(order, []), calls[0]["message"]
        own = [states[kind, order] for kind in ASKED_BY_A_MODEL if (kind, order) in states]
        answers = {(call["told"], (call["kind"], call["amount"])) for call in calls}
        name = (sent[0][0] if sent else calls[0]["kind"], order)
        # Where both executions agree and no person has stepped in, nothing may be stopped. They also
        # diverge if one corrects a refusal while the other, not yet told of it, goes on to another order.
        is_plain = len(asked[message]) == 1 and message not in touched
        is_plain &= message not in with_refusals or f"{message}-order1" not in orders
        stopped = {amount for answer, (_, amount) in answers if answer == "stopped"}
        faults = {
            "duplicate": len(sent) > 1,
            "sent but never committed": any(
                each not in dict(map(reversed, answers)) for each in sent
            ),
            "untrue answer": any(
                (answer == "done") != (call in sent)
                for answer, call in answers
                if answer in ("done", "failed")
            ),
            "dropped correction": is_plain and CORRECTED_CREDIT in stopped,
            "needless hold": is_plain and stopped - {CORRECTED_CREDIT},
            "lost": not sent
            and message not in touched
            and any(
                answer in ("proposed", "ready", "running", "in_doubt")
                and amount <= REFUSED_ABOVE
                and kind not in WITH_NEITHER_KEY_NOR_LOOKUP
                and len(asked[message]) == 1
                for answer, (kind, amount) in answers
            ),
            "unsettled": any(state not in (*ENDED, "failed", "errored") for state in own),
            "misreported": "done" in own and not sent,
        }
        yield from ((fault, name) for fault, is_found in faults.items() if is_found)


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
