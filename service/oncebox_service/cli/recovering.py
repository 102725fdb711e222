"""`oncebox recover`: see what a database that has gone back in time may have lost, and release its kinds."""

from typing import Annotated, Any

import typer

from oncebox.errors import InvalidInput
from oncebox_core.operations import recovering
from oncebox_core.operations.recovering import Situation
from oncebox_core.store.rewinds import lost_claims
from oncebox_core.store.rewinds.lost_claims import Lost
from oncebox_service.cli.options import AsJson, DatabaseUrl, actor, open_database
from oncebox_service.presenting.terminal import complain, print_json, print_table, say
from oncebox_service.presenting.words import counted


def _flag(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


def recover(
    doubt: Annotated[
        bool, _flag("--doubt", "Put in doubt what may have been sent, and release the rest.")
    ] = False,
    nothing_lost: Annotated[
        bool, _flag("--nothing-lost", "Release everything, after a planned move.")
    ] = False,
    rewound: Annotated[
        bool, _flag("--rewound", "Say that it was restored, where that cannot be noticed.")
    ] = False,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    if nothing_lost and (doubt or rewound):
        raise InvalidInput("--nothing-lost contradicts --doubt and --rewound. Choose one.")
    with open_database(database_url) as database:
        if rewound:
            database.run(recovering.declare)
        situation = database.run(recovering.look)
        if as_json:
            print_json(situation)
        elif situation:
            _show(situation)
        tell = complain if as_json else say
        if doubt:
            count = recovering.doubt(database, actor())
            tell(
                f"Put {counted(count, 'effect')} in doubt, and released the rest. See `oncebox "
                f"list --state in_doubt`."
            )
        elif nothing_lost:
            database.run(recovering.release, actor())
            tell("Released every kind.")
        elif situation and not as_json:
            say(_advice(situation))
        elif not as_json:
            say("The database shows no sign of having gone back in time.")
            _show_unrecorded(database.run(lost_claims.unrecorded))


def _show_unrecorded(calls: list[Lost]) -> None:
    if calls:
        say(
            "An earlier gap made these calls. Have their events delivered again, to get them on record."
        )
        print_table(("KIND", "KEY"), ((each.kind, each.key) for each in calls))


def _show(situation: Situation) -> None:
    gap = situation.gap
    say(f"The database may have gone back in time. {gap.cause}")
    print_table((), [("Last known (UTC)", gap.since), ("Noticed (UTC)", gap.noticed_at)])
    print_table(
        ("KIND", "NOW", "UNFINISHED", "LOST CLAIMS", "OF THOSE, RECORDED"),
        (
            (s.kind, "held" if s.is_held else "goes on", s.unfinished, s.lost, s.recorded)
            for s in situation.stakes
        ),
    )


def _advice(situation: Situation) -> str:
    gap = situation.gap
    if gap.is_accounted_for and not gap.is_loss_seen:
        return "Every dispatcher has found its last commit, so work goes on by itself in a moment."
    if gap.is_accounted_for:
        return (
            "Every dispatcher has written down its lost claims, which --json lists. "
            "--doubt puts only those in doubt, also if they are recorded again later."
        )
    silent = f" These have not: {', '.join(gap.owing)}." if gap.owing else ""
    planned = " If this was a planned move that lost nothing, use --nothing-lost."
    return (
        f"Not every dispatcher of that time has written down all that it sent.{silent} So --doubt "
        "takes every unfinished effect for sent, and cannot know those that are recorded again "
        "afterwards. Have the events of the gap delivered again first."
        f"{'' if situation.lost else planned}"
    )
