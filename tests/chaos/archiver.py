"""Archive again and again, beside everything else."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import oncebox
from oncebox.shared.database import DATABASE_ERRORS
from oncebox_core import archiving
from tests.chaos.catalog import ARCHIVED_AFTER

# An archived effect cannot be reversed, so no event goes that is still to be undone.
_OLDEST_UNDO = "SELECT coalesce(date_part('epoch', now() - min(at)), 0) FROM to_undo"

database = oncebox.Outbox().database
while True:
    with suppress(*DATABASE_ERRORS, oncebox.WrongState):
        older_than = ARCHIVED_AFTER + database.run(lambda tx: tx.value(_OLDEST_UNDO))
        archiving.archive(database, Path(sys.argv[1]), older_than)
    time.sleep(3)
