"""Effects: their rows, their queue, and `move`, the one way in which Python changes their state.

Every feature builds on this one, and so may also use its modules: `jobs`, `history`, `queue`, `holds`,
`moves`, `scopes`, `search`, `causes` and `follow_ups`.
"""

from oncebox_core.effects.follow_ups import move
from oncebox_core.effects.jobs import Event, Job, read_job
from oncebox_core.effects.moves import Move
from oncebox_core.effects.scopes import job_scope
