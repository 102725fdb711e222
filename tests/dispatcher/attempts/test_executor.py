"""An attempt can be run with no dispatcher."""

import asyncio

from oncebox_dispatcher.attempts import Executor
from oncebox_dispatcher.tenants import Turn
from tests.support.http_provider import answer
from tests.support.kinds import http_kind


def test_any_process_can_claim_send_and_settle(box, provider):
    box.apply(charge=http_kind("at_most_once", breaker=False))
    provider.then(answer(), answer(500))
    effects = [box.record(key=key) for key in "ABC"]

    async def run_two():
        async with Executor(box.url) as executor:
            turn = Turn(await executor.definition("charge"))
            for _ in range(2):
                (claimed,) = (await executor.claim(turn)).calls
                await executor.settle(await executor.send(claimed))

    asyncio.run(run_two())
    assert [box.get(each).state for each in effects] == ["done", "in_doubt", "proposed"]
    assert (len(provider.requests), box.value("SELECT count(*) FROM oncebox.dispatcher")) == (2, 0)
