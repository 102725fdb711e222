"""What the browser tests share. Set SCREENSHOTS to a folder to keep a picture of every page examined."""

import os

from axe_playwright_python.sync_playwright import Axe

PHONE = {"width": 360, "height": 700}


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def send_twice(page, button):
    """As a double click does: the form arrives twice, and the page shows the second answer."""

    def repeat(route):
        route.fetch(max_redirects=0)
        route.continue_()

    page.route(lambda _: True, repeat, times=1)
    with page.expect_navigation():
        button.click()


def shown(page, label):
    return page.locator(f".fields > div:has(> dt:text('{label}')) > dd").first.inner_text()


def words(page):
    return " ".join(page.inner_text("main").split())


def examine(page, name):
    """Desktop in the light and a phone in the dark cover every rule of the style sheet."""
    folder = os.environ.get("SCREENSHOTS")
    looks = [(1280, "light"), (360, "dark"), *[(1280, "dark"), (360, "light")] * bool(folder)]
    for width, scheme in looks:
        page.set_viewport_size({"width": width, "height": 600})
        page.emulate_media(color_scheme=scheme)
        if folder:
            page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True)
    page.evaluate("for (const each of document.querySelectorAll('details')) each.open = true")
    page.evaluate(Axe().axe_script)
    for width, scheme in looks:
        page.set_viewport_size({"width": width, "height": 600})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        found = page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")
        assert found["passes"]
        assert [(name, v["id"], v["nodes"][0]["html"]) for v in found["violations"]] == []
