"""Take effects through the gate: read their facts, judge them, and store the verdicts."""

from oncebox_dispatcher.gate.batches import GateWorker, explain
from oncebox_dispatcher.gate.observing import judge_observed
from oncebox_dispatcher.gate.screening import (
    Prepared,
    held,
    obstacle,
    prepare,
    stale_verdict,
    undone,
    wake_effects_with_same_hold,
    write_stops,
)
from oncebox_dispatcher.gate.verdicts import Case, conclude
