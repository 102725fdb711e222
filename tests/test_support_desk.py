import re
import runpy

from oncebox_service.postgres import free_port
from tests.support.api import Api
from tests.support.paths import EXAMPLES

FOLDER = EXAMPLES / "support_desk"
LEDGER = [
    "teapots-desk: message to CUST-118: Let me look.",
    "teapots-desk: refund to CUST-118: 2500 USD of ch_1",
    "teapots-desk: message to CUST-118: I have refunded 25.00.",
    "teapots-desk: refund to CUST-118: 2500 USD of ch_2",
    "lamps-desk: refund to CUST-118: 2500 USD of ch_1",
]


def test_the_story_sends_each_thing_once_however_often_it_is_played(box, monkeypatch, capsys):
    monkeypatch.chdir(box.folder)
    monkeypatch.setenv("ONCEBOX_DATABASE_URL", box.url)
    port = free_port()
    monkeypatch.setenv("ONCEBOX_PUBLIC_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("ONCEBOX_LINK_SECRET", "x" * 32)
    monkeypatch.setenv("SMTP_URL", f"smtp://127.0.0.1:{free_port()}")
    browser = Api(box, port=port).client()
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
        "the same request has been made before",
        "reminder: changed",
        "is accepted by the provider",
        "has arrived: settled",
        "has arrived: duplicate",
    ):
        assert said in printed
    assert box.counts() == {"done": 6, "cancelled": 1, "failed": 1, "awaiting_approval": 2}
    conversation = box.cli("show", 1).out.partition("CONVERSATION")[2]
    assert re.findall(r"MSG-\S+", conversation) == [
        "MSG-1",
        "MSG-1",
        "MSG-1#2",
        "MSG-1#2",
        "MSG-1",
        "MSG-3",
    ]

    large = box.outbox.get(kind="refund", key="MSG-2", tenant="lamps")
    assert "by manager@lamps" in box.cli("approve", large.id, "--by", "manager@teapots.example").err
    (link,) = set(
        re.findall(r"To manager@lamps.example: Refund 6000 cents\? Decide at (\S+)", printed)
    )
    browser.post(f"{link}/approve", data={"revision": 1, "attempt": 0}).raise_for_status()
    assert box.settles(large).state == "done"
    assert (
        (box.folder / "ledger.txt")
        .read_text()
        .endswith("lamps-desk: refund to CUST-118: 6000 USD of ch_1\n")
    )


def test_its_readme_shows_lines_of_the_real_agent():
    diffs = re.findall(r"```diff\n(.*?)```", (FOLDER / "README.md").read_text(), re.DOTALL)
    shown = {line[1:] for line in "".join(diffs).splitlines() if line[:1] in ("+", " ")}
    assert len(shown) > 8
    assert shown <= set((FOLDER / "desk.py").read_text().splitlines())
