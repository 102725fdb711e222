import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.api import new_token
from tests.support.waiting import PATIENCE_SECONDS

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session, since Playwright keeps an event loop running in this thread."""
    # The headless shell renders alike, for under half the CPU.
    names = ("chromium-headless-shell", "chromium", "chromium-browser")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "Install Chromium."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def open_page(browser, api):
    """A new browser profile. Whatever its security policy had to block fails the test."""
    contexts, blocked = [], []

    def note(message):
        if "Content Security Policy" in message.text:
            blocked.append(message.text)

    def open_page(url=api.url, **options):
        contexts.append(browser.new_context(base_url=url, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("console", note)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert blocked == []


@pytest.fixture
def sign_in(box, open_page):
    def sign_in(*roles, at="/", **options):
        page = open_page()
        page.goto(at)
        page.get_by_label("Token").fill(new_token(box, *roles, **options))
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Sign out").wait_for()
        return page

    return sign_in
