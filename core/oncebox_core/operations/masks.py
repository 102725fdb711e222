"""Find the masks in a stored value: the labels that stand where a provider echoed a variable."""

import re
from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction
from oncebox._secrets import may_be_secret
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.store import catalogs
from oncebox_core.store.effects import jobs
from oncebox_core.store.effects.jobs import Job

_LABEL = re.compile(r"\$\{([^{}]+)\}|\[secret\]")
_LABEL_IN_JSON = re.compile(_LABEL.pattern.encode())


def has_labels(value: Any) -> bool:
    return bool(value) and _LABEL.search(dumps(value)) is not None


def copied_masks(tx: Transaction, job: Job) -> list[str]:
    """The masks that a caller has read in some result, and put in this payload as if they were values."""
    if job.is_follow_up or not _LABEL_IN_JSON.search(job.payload):
        return []
    labels = {label[0] for label in _LABEL.finditer(bytes(job.payload).decode())}
    return sorted(
        {
            label
            for shown in jobs.showing(tx, job, sorted(labels))
            for label in labels & stored_masks(tx, shown.text, shown.kind, {shown.catalog_version})
        }
    )


def masks_in(value: Any, kind: Kind) -> frozenset[str]:
    """`kind` is the one that stored the value. A label that it could not have written is text."""

    def could_write(name: str | None) -> bool:
        if name is None or name in kind.references:
            return True
        return kind.runs_python and may_be_secret(name)

    found = _LABEL.finditer(dumps(value)) if value else ()
    return frozenset(label[0] for label in found if could_write(label[1]))


def stored_masks(
    tx: Transaction, value: Any, kind: str, versions: set[int | None]
) -> frozenset[str]:
    """The masks in results of this kind, whose effects were sent under these versions.

    A lookup gives its result under the newest version, so that one counts too.
    """
    if not has_labels(value):
        return frozenset()
    makers = [catalogs.stored_kind(tx, kind, version) for version in versions if version]
    makers.append(catalogs.newest_kind(tx, kind))
    return frozenset().union(*(masks_in(value, maker) for maker in makers))
