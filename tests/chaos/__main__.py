import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.chaos import campaign, faults
from tests.chaos.sabotage import SAFEGUARDS

parser = argparse.ArgumentParser(prog="make chaos")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--effects", type=int, default=250_000, help="in each mode")
parser.add_argument("--faults", type=int, default=375, help="in each mode")
parser.add_argument("--only", nargs="+", choices=[*faults.BY_MODE, *SAFEGUARDS])
arguments = parser.parse_args()
# Every statement and every call passes through a thread of this process, and leases are short.
sys.setswitchinterval(0.0005)


def listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common()) or "none"


def passes(name):
    """A mode passes with no violation. A run without a safeguard passes if the checker objects."""
    folder, began = Path(tempfile.mkdtemp(prefix=f"oncebox-chaos-{name}-")), time.monotonic()
    if is_sabotaged := name in SAFEGUARDS:
        result = campaign.run(folder, "postgres", arguments.seed, 1500, 10, name)
    else:
        result = campaign.run(folder, name, arguments.seed, arguments.effects, arguments.faults)
    names = Counter(violation for violation, _ in result.violations)
    print(f"Without the {name}" if is_sabotaged else f"In {name} mode", end="")
    print(f", seed {arguments.seed}, {time.monotonic() - began:.0f} s")
    print(f"  {result.states.total():,} effects: {listed(result.states)}")
    print(f"  {result.faults.total()} faults: {listed(result.faults)}")
    print(f"  Failovers, by how they ended: {listed(result.gaps)}")
    print(f"  Commit acknowledgements lost: {result.lost_acks}")
    print(f"  Sent before the last fault ended: {result.share_amid_faults:.0%}")
    print(f"  History: {listed(result.events)}")
    print(f"  Models were told: {listed(result.answers)}")
    print(f"  Violations: {listed(names)}", flush=True)
    if is_right := SAFEGUARDS[name].is_missed_in(result) if is_sabotaged else not names:
        shutil.rmtree(folder)
    else:
        print(
            *result.violations[:40],
            *result.evidence,
            f"The logs, the ledger and a dump are kept in {folder}",
            sep="\n",
        )
    return is_right


results = [passes(name) for name in arguments.only or [*faults.BY_MODE, *SAFEGUARDS]]
sys.exit(not all(results))
