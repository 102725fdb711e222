"""Pin this checkout as a release: `python -m tests.release 0.2.0` writes tests/release/0.2.0."""

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from oncebox_service import postgres
from tests.release import story
from tests.release.revisions import revision_digests
from tests.release.surface import documented, surface
from tests.support.box import Box
from tests.support.dumps import dump
from tests.support.http_provider import HttpProvider
from tests.support.mail_server import MailServer


def new_box(stack, server_url):
    url = stack.enter_context(postgres.throwaway_database(server_url))
    postgres.migrate(url)
    return stack.enter_context(Box(url, Path(stack.enter_context(tempfile.TemporaryDirectory()))))


def write(folder):
    folder.mkdir()
    (folder / "revisions.sha256").write_text("".join(f"{line}\n" for line in revision_digests()))
    with ExitStack() as stack:
        server_url = stack.enter_context(postgres.throwaway_cluster()).url
        provider = stack.enter_context(HttpProvider(port=story.provider_port(folder)))
        mail = stack.enter_context(MailServer())
        os.environ |= {"PROVIDER_URL": provider.url, "SMTP_URL": f"smtp://127.0.0.1:{mail.port}"}
        os.environ |= {"LOGNAME": "operator", "PGTZ": "UTC"}
        pinned = documented(surface(new_box(stack, server_url)), Path.cwd())
        (folder / "surface.txt").write_text("".join(f"{line}\n" for line in pinned))
        box = new_box(stack, server_url)
        expected = {"secrets": story.begin(box, provider)}
        expected["head"] = box.cli("audit", "head").out.strip()
        expected["shown"] = story.observe(box)
        (folder / "dump.sql").write_text(dump(box.url))
        expected["sent"] = story.finish(box, provider, mail)
        (folder / "expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    write(Path(__file__).with_name(sys.argv[1]))
