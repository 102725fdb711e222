"""`oncebox demo`: worked examples, judged by the providers' own ledgers."""

from oncebox_service.demo import order_triage, replenishment
from oncebox_service.demo.stage import LedgerLine, set_stage
from oncebox_service.presenting.terminal import complain, print_table, say
from oncebox_service.runtime.process import exit_on_sigterm
from oncebox_service.runtime.settings import Settings


def run_demo(settings: Settings, *, serve: bool = False) -> bool:
    """Whether every ledger holds exactly what it should."""
    exit_on_sigterm()
    say("The agent here is scripted, so no model or model key is needed. The providers are local")
    say("stand-ins. PostgreSQL, HTTP, SMTP and the dispatcher processes are real.")
    with set_stage(settings.database_url) as stage:
        if serve:
            from oncebox_service.demo import open_house
            from oncebox_service.server import ApiServer

            server = ApiServer(stage.url, settings)  # A taken port should fail before the stories.
        print()
        ledgers = order_triage.play(stage)
        print()
        ledgers += replenishment.play(stage)
        is_right = report(ledgers)
        if serve:
            open_house.serve(stage, server, settings)
    return is_right


def report(ledgers: list[LedgerLine]) -> bool:
    print()
    print_table(
        ("PROVIDER'S OWN LEDGER", "REQUESTS", "ENTRIES", "CONTENT"),
        (
            (line.provider, line.requests or "-", len(line.entries), "; ".join(line.entries))
            for line in ledgers
        ),
    )
    print()
    wrong = [line for line in ledgers if line.entries != line.expected]
    for line in wrong:
        complain(f"Wrong: {line.provider} should hold {'; '.join(line.expected)}.")
    if not wrong:
        say("Everything happened exactly once.")
    return not wrong
