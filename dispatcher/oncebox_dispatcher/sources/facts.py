"""Read the facts that the gate judges an effect by."""

from oncebox_core.catalog.expressions.scope import Scope
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import Ask, NoAnswer


async def gather_facts(asks: dict[str, Ask], scope: Scope, secrets: Secrets) -> Scope | NoAnswer:
    """The scope with its facts. They are read in order, so one may use those before it."""
    for name, ask in asks.items():
        answer = await ask(scope, secrets)
        if isinstance(answer, NoAnswer):
            return NoAnswer(f"The fact {name} could not be read. {answer.reason}")
        scope = scope.plus(facts=scope.values["facts"] | {name: answer.value})
    return scope
