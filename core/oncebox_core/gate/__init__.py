"""The gate's rules: checks, policy, budgets, and what makes an effect need a person."""

from oncebox_core.gate.budgets import (
    Ledger,
    NoLimit,
    Share,
    forget_totals,
    read_ledger,
    reserve,
    shares,
)
from oncebox_core.gate.rules import (
    Concern,
    Tested,
    Twin,
    Verdict,
    about_correction,
    about_twins,
    counted_twins,
    index_likenesses,
    judge,
    likenesses_of,
    lock_likenesses,
    may_approve,
    may_delegate,
    own_concerns,
    twins_of,
    with_any_likeness,
)
from oncebox_core.gate.simulation import simulate
