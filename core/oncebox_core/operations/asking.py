"""Ask each named approver, by an effect that carries a link of their own."""

import hashlib
import secrets
from collections.abc import Iterable

from oncebox._limits import storable
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput
from oncebox.states import State
from oncebox_core.catalog.model.gate import Asking
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations.approval_links import Terms
from oncebox_core.operations.approvals import has_approved, is_recorder
from oncebox_core.operations.follow_ups import record_or_hold
from oncebox_core.people import bare_name, person
from oncebox_core.store import catalogs
from oncebox_core.store.audit import history
from oncebox_core.store.effects import links
from oncebox_core.store.effects.jobs import Job, read_by_ids
from oncebox_core.store.effects.moves import Move

ASKER = "oncebox:ask"


def ask_approvers(tx: Transaction, moves: Iterable[Move]) -> None:
    """Of these moves, which are written, those to `awaiting_approval` may call for it."""
    ids = [each.id for each in moves if each.to_state == State.AWAITING_APPROVAL]
    for job in read_by_ids(tx, ids) if ids else ():
        if job.state != State.AWAITING_APPROVAL or not (job.verdict and job.catalog_version):
            continue
        kind = catalogs.stored_kind(tx, job.kind, job.catalog_version)
        rule = next((each for each in kind.policy or [] if each.name == job.verdict["rule"]), None)
        if rule and rule.ask:
            for approver in {person(name): name for name in job.verdict["approvers"]}.values():
                if not (has_approved(approver, job.approvals) or is_recorder(tx, job.id, approver)):
                    _ask(tx, job, kind, rule.ask, approver)


def _ask(tx: Transaction, job: Job, kind: Kind, asking: Asking, approver: str) -> None:
    # Nobody can have put this in a payload, so only the catalog says where the link will stand.
    marker = f"https://link.invalid/{secrets.token_hex(16)}"
    whom = hashlib.sha256(approver.encode()).hexdigest()[:12]
    suffix = f"ask-{links.lasting_name(job.kind, job.key)}.{job.revision}.{job.generation}.{whom}"
    try:
        receipt = record_or_hold(
            tx, job, kind, asking, suffix, ASKER, approver=bare_name(approver), link=marker
        )
        if not receipt.created:
            raise InvalidInput(f"Its key is taken, by effect {receipt.id}.")
    except InvalidInput as error:  # It can still be approved in the console.
        history.note(
            tx, job.id, "ask_failed", ASKER, storable(f"Could not ask {approver}: {error}")
        )
        return
    links.mark_asking(tx, receipt.id, {"marker": marker, "terms": Terms.of(job, approver)})
    history.note(tx, job.id, "asked", ASKER, f"Asked {approver}, by effect {receipt.id}.")
