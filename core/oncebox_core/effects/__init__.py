"""Effects: their rows, their queue, and the one way in which their state changes."""

from oncebox_core.effects.follow_ups import (
    NOTIFIER,
    PRESUME_SENT,
    PendingFollowUp,
    make_again,
    make_payload,
    move,
    record_for,
    record_or_hold,
)
from oncebox_core.effects.history import (
    DECISIONS,
    KEPT_REASON,
    MAX_TRACE_ROWS,
    STANDING,
    Horizon,
    actors,
    note,
    withdrawn_by,
)
from oncebox_core.effects.holds import Correction, KeyRange, Relative
from oncebox_core.effects.jobs import (
    BATCH_BYTES,
    KEY_ADVICE,
    OF_THE_EVENT,
    Event,
    Job,
    LostClaim,
    is_full,
    lock_row,
    lock_unmoved,
    read_batch,
    read_by_ids,
    read_job,
)
from oncebox_core.effects.moves import (
    CORRECT,
    DUE_NOW,
    Finding,
    Held,
    Judged,
    Mended,
    Move,
    Regated,
    Rejected,
    Settlement,
    Started,
    Unmasked,
)
from oncebox_core.effects.queue import IN_TENANT_QUEUE, Workload, survey
from oncebox_core.effects.scopes import (
    choose_provider_key,
    copied_masks,
    job_scope,
    make_scope,
    masks_in,
    request_digest,
    stored_masks,
    unexpanded,
    without_secrets,
)
from oncebox_core.effects.search import MAX_PAGE, Filter, Page, StoppedCall, matching_ids
