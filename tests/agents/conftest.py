from pathlib import Path

import pytest

from tests.support.mail_server import MailServer

EXAMPLES = Path(__file__).parents[2] / "examples" / "order_triage"


@pytest.fixture
def mail(box, provider, monkeypatch):
    """The order-triage example's catalog, with its providers."""
    assert box.cli("apply", EXAMPLES / "oncebox.yaml").code == 0
    with MailServer() as server:
        monkeypatch.setenv("SMTP_URL", f"smtp://127.0.0.1:{server.port}")
        monkeypatch.setenv("GATEWAY_URL", provider.url)
        monkeypatch.setenv("GATEWAY_TOKEN", "gateway-token")
        monkeypatch.setenv("ONCEBOX_DATABASE_URL", box.url)
        yield server
