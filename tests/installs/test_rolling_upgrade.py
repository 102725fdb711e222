"""The steps of docs/upgrading.md, with the first release's own processes, which come from git."""

import os
import subprocess
import sys

from benchmarks.upgrade import CALLER, released_source
from tests.support.box import COMMAND, Box
from tests.support.processes import Process
from tests.support.waiting import until

CATALOG = """
kinds:
  charge:
    schema: {type: object, properties: {customer_id: {}, amount: {}, currency: {}}}
    repeat: at_most_once
    http: {url: "${PROVIDER_URL}", json: {key: "{{ key }}"}}
"""


def test_old_and_new_processes_share_the_work_of_an_upgrade(empty_url, provider, tmp_path):
    shared = {"ONCEBOX_DATABASE_URL": empty_url, "PROVIDER_URL": provider.url}
    old = os.environ | shared | released_source(tmp_path / "released")
    (catalog := tmp_path / "oncebox.yaml").write_text(CATALOG)
    for words in (["migrate"], ["apply", catalog]):
        subprocess.run([*COMMAND, *words], env=old, check=True, capture_output=True)

    def sends_more():
        before = len(provider.effects)
        until(lambda: len(provider.effects) > before + 20)

    with Box(empty_url, tmp_path) as box:
        dispatcher = Process([*COMMAND, "dispatch"], tmp_path / "dispatcher.log", env=old)
        records = [sys.executable, "-c", CALLER, empty_url, tmp_path / "records"]
        caller = Process(records, tmp_path / "caller.log", env=old)
        box.callback(dispatcher.destroy)
        box.callback(caller.destroy)
        sends_more()
        assert box.cli("migrate").code == 0
        sends_more()
        box.spawn_dispatcher(**shared)
        claimers = "SELECT count(DISTINCT actor) FROM oncebox.history WHERE event = 'claimed'"
        until(lambda: box.value(claimers) == 2)
        sends_more()
        dispatcher.stop()
        catalog.write_text(f"{CATALOG}    may_correct: true\n")
        assert box.cli("apply", catalog).code == 0
        sends_more()
        caller.destroy()
        done = box.comes_to_rest()["done"]
        assert box.counts() == {"done": done}
        assert sorted(int(each.json["key"]) for each in provider.effects) == list(range(done))
        assert "Traceback" not in caller.log + dispatcher.log
        assert box.cli("audit", "verify").code == 0
