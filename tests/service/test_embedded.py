"""A dispatcher inside the application's own process."""

import asyncio
from importlib import import_module

import pytest

import oncebox
from tests.support.tools_files import write_tools

TOOLS = """
sent = []

@oncebox.effect(repeat="at_most_once")
def pay(cents: int) -> int:
    sent.append(cents)
    return cents
"""


def test_a_block_applies_the_file_and_sends_its_effects_in_this_process(box):
    path = write_tools(box.folder, TOOLS)

    def deliver(key, cents):
        with box.outbox.tools(key, wait=60):
            return import_module(path.stem).pay(cents)

    async def serve():
        async with oncebox.dispatching(path, database_url=box.url):
            return deliver("M-1", 5), deliver("M-2", 7)

    with oncebox.dispatching(path, database_url=box.url):
        assert deliver("M-1", 5) == 5
    assert (asyncio.run(serve()), import_module(path.stem).sent) == ((5, 7), [5, 7])
    assert box.sql("SELECT * FROM oncebox.dispatcher") == []


def test_a_file_that_cannot_be_read_is_named(box):
    with (
        pytest.raises(oncebox.CatalogError, match=r"missing\.py"),
        oncebox.dispatching(box.folder / "missing.py", database_url=box.url),
    ):
        pass
