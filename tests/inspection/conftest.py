"""A real browser, for the pages."""

import shutil

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright, from the dev extra")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a file, and holds it to making no request, no console message and no element of its data."""
    page, events = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))

    def visit(path):
        events.clear()
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.locator("script, img, i").count() == 0
        assert page.evaluate("getComputedStyle(document.querySelector('nav')).position") == "sticky"
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert "\x1b" not in path.read_text(encoding="utf-8")
        return page

    yield visit
    page.close()
