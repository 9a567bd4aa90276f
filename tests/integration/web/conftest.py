import pytest
from playwright.sync_api import expect

from tests import needs
from tests.integration.web.browser import chromium
from tests.unit.server.conftest import server as server
from tests.unit.server.conftest import shop as shop

PATIENCE_MS = 60_000


# Not for the session: Playwright keeps an event loop and child processes that others would meet.
@pytest.fixture(scope="package")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with chromium(needs.tool("chromium"), "--host-resolver-rules=MAP *.test 127.0.0.1") as running:
        yield running


@pytest.fixture(scope="package")
def tab(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(PATIENCE_MS)
    return page


@pytest.fixture
def console(tab):
    """The errors of the page so far. A test that expects some ends with `leave`."""
    errors = []

    def on_message(message):
        if message.type == "error":
            errors.append(message.text)

    def on_error(error):
        errors.append(str(error))

    tab.on("console", on_message)
    tab.on("pageerror", on_error)
    yield errors
    tab.goto("about:blank")
    tab.remove_listener("console", on_message)
    tab.remove_listener("pageerror", on_error)
    assert errors == []


@pytest.fixture
def page(tab, console):
    return tab
