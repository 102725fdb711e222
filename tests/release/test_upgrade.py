"""An upgrade under the last release's running processes, which come from git."""

import os
import subprocess
import sys

from benchmarks.upgrade import released_source
from tests.support.box import COMMAND, Box
from tests.support.processes import Process
from tests.support.waiting import until

TURNED_AWAY = "Upgrade it to 0.3 or later"
CATALOG = """
kinds:
  charge:
    schema: {type: object, properties: {customer_id: {}, amount: {}, currency: {}}}
    repeat: at_most_once
    http: {url: "${PROVIDER_URL}", json: {key: "{{ key }}"}}
"""
CALLER = """
import itertools, time, oncebox
outbox = oncebox.Outbox()
for number in itertools.count():
    outbox.commit(oncebox.Intent("charge", {"amount": 1}, number))
    time.sleep(0.01)
"""


def test_older_processes_stop_with_a_clear_error_and_nothing_is_sent_twice(
    empty_url, provider, tmp_path
):
    shared = {"ONCEBOX_DATABASE_URL": empty_url, "PROVIDER_URL": provider.url}
    old = os.environ | shared | released_source(tmp_path / "released")
    (catalog := tmp_path / "oncebox.yaml").write_text(CATALOG)
    for words in (["migrate"], ["apply", catalog]):
        subprocess.run([*COMMAND, *words], env=old, check=True, capture_output=True)

    with Box(empty_url, tmp_path) as box:
        dispatcher = Process([*COMMAND, "dispatch"], tmp_path / "dispatcher.log", env=old)
        caller = Process([sys.executable, "-c", CALLER], tmp_path / "caller.log", env=old)
        box.callback(dispatcher.destroy)
        box.callback(caller.destroy)
        until(lambda: len(provider.effects) > 20)
        refused = box.cli("migrate")
        assert (refused.code, "older release are running" in refused.err) == (1, True)
        assert box.cli("migrate", "--drain").code == 0
        last = box.record(key="last")
        for each in (caller, dispatcher):
            each.await_log(TURNED_AWAY)
        assert box.get(last).attempt == 0
        dispatcher.stop()
        for words in (["dispatch", "--until-idle"], ["list"], ["apply", catalog]):
            late = subprocess.run(
                [*COMMAND, *words], env=old, capture_output=True, text=True, timeout=60
            )
            assert (late.returncode, TURNED_AWAY in late.stderr) == (1, True), late.stderr
        box.drain()
        sent = [each.json["key"] for each in provider.effects]
        assert box.counts() == {"done": len(sent)} == {"done": len(set(sent))}
        assert box.cli("audit", "verify").code == 0
