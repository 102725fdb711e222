import json

from oncebox_core.catalog import levels
from tests.release.surface import catalog_keys
from tests.support.kinds import http_kind
from tests.support.paths import ROOT


def test_apply_names_what_a_live_older_dispatcher_cannot_read(box, tmp_path):
    box.sql("INSERT INTO oncebox.dispatcher (name, kinds, seen_at) VALUES ('old', '{}', now())")
    lookup = {"sql": "select 1", "complete": "true"}
    kinds = {"new": http_kind(lookup=lookup), "old": http_kind(http={"json": {"plain": 1}})}
    kinds["told"] = http_kind(notify=[{"on": ["done", "ended"], "kind": "old"}])
    (tmp_path / "c.yaml").write_text(json.dumps({"fill_defaults": True, "kinds": kinds}))
    warning, other = box.cli("apply", tmp_path / "c.yaml").err.splitlines()
    assert "old is too old for lookup.complete, so it leaves new to newer ones" in warning
    assert "too old for notify.on.ended" in other


def test_every_key_that_the_first_release_lacks_has_a_level():
    released = set((ROOT / "tests/release/0.1.0/surface.txt").read_text().splitlines())
    added = {line.split()[0] for line in set(catalog_keys()) - released} - {"expression"}
    listed = [key for keys in levels.ADDED.values() for key in keys]
    # No dispatcher reads `include` or `webhooks`, and a new value is listed under its key.
    listed += [
        "include",
        "webhooks",
        "replies.then",  # Its new value needs the kind's `accepted`, which has a level.
        *(key.rpartition(".")[0] for key in listed if key.startswith("notify.on")),
    ]
    assert added
    assert [path for path in added if not any(f".{key}." in f".{path}." for key in listed)] == []
