"""Read the facts that the gate judges effects by."""

from oncebox_core.catalog.expressions.language import Scope
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import Asker, NoAnswer


async def gather_facts(
    askers: dict[str, Asker], scopes: list[Scope], secrets: Secrets
) -> list[Scope | NoAnswer]:
    """Each scope with its facts. They are read in order, so one may use those before it."""
    gathered: list[Scope | NoAnswer] = list(scopes)
    for name, asker in askers.items():
        live = {place: each for place, each in enumerate(gathered) if isinstance(each, Scope)}
        answers = await asker.ask(list(live.values()), secrets) if live else []
        for (place, scope), answer in zip(live.items(), answers, strict=True):
            if isinstance(answer, NoAnswer):
                gathered[place] = NoAnswer(f"The fact {name} could not be read. {answer.reason}")
            else:
                gathered[place] = scope.plus(facts=scope.values["facts"] | {name: answer})
    return gathered
