import re
import runpy

from tests.support.paths import EXAMPLES

FOLDER = EXAMPLES / "support_desk"
LEDGER = [
    "message to CUST-118: Let me look.",
    "refund to CUST-118: 2500 USD of ch_1",
    "message to CUST-118: I have refunded 25.00.",
]


def test_the_story_sends_each_thing_once_however_often_it_is_played(box, monkeypatch, capsys):
    monkeypatch.chdir(box.folder)
    monkeypatch.setenv("ONCEBOX_DATABASE_URL", box.url)
    assert box.cli("apply", FOLDER / "oncebox.yaml").err == ""
    box.dispatch()
    for _ in range(2):
        runpy.run_path(FOLDER / "story.py", run_name="__main__")
        assert (box.folder / "ledger.txt").read_text().splitlines() == LEDGER
    printed = capsys.readouterr().out
    for said in (
        "ch_1 was paid in USD",
        'text = "Let me look."',
        "a person's approval",
        "reminder: changed",
    ):
        assert said in printed
    assert box.counts() == {"done": 3, "cancelled": 1, "awaiting_approval": 1}
    conversation = box.cli("show", 1).out.partition("CONVERSATION")[2]
    assert re.findall(r"MSG-\S+", conversation) == ["MSG-1", "MSG-1", "MSG-1#2", "MSG-1", "MSG-2"]


def test_its_readme_shows_lines_of_the_real_agent():
    diffs = re.findall(r"```diff\n(.*?)```", (FOLDER / "README.md").read_text(), re.DOTALL)
    shown = {line[1:] for line in "".join(diffs).splitlines() if line[:1] in ("+", " ")}
    assert len(shown) > 8
    assert shown <= set((FOLDER / "desk.py").read_text().splitlines())
