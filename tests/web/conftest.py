import functools

import pytest
from playwright.sync_api import sync_playwright

from testing.api import Api
from testing.browser import PATIENCE_MS, ChatPage, chromium, firefox
from testing.processes import Processes, wait_for

# Chromium logs each of these as an error, and the tests provoke them.
EXPECTED = ("Failed to load resource",)


def pytest_generate_tests(metafunc):
    if "browser" not in metafunc.fixturenames:
        return
    marked = metafunc.definition.get_closest_marker
    browsers = [chromium]
    if not marked("chromium_only"):
        browsers.append(pytest.param(firefox, marks=() if marked("firefox") else pytest.mark.full))
    metafunc.parametrize("browser", browsers, indirect=True)


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def launch(downloads):
    """Not for the session: Playwright's event loop would be in the way of asynchronous tests."""
    with sync_playwright() as playwright:
        yield functools.cache(lambda kind: kind(playwright, downloads_path=downloads))


@pytest.fixture
def browser(request, launch):
    return launch(request.param)


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("parrot")) as processes:
        yield processes.parrot("--jaeger-url", "http://jaeger.test/").ready()


@pytest.fixture(scope="session")
def two_parrots(tmp_path_factory):
    """The first takes images. Each has a context of 400 bytes."""
    flags = ("--model", "sighted", "--model", "blind", "--vision", "--context", 400)
    with Processes(tmp_path_factory.mktemp("two_parrots")) as processes:
        url = processes.parrot(*flags).ready()
        wait_for(lambda: len(Api(url).get("/v1/models")["data"]) == 2, "both models")
        yield url


@pytest.fixture
def new_context(browser):
    """No page may throw, or break its security policy."""
    contexts, faults = [], []

    def note(message):
        if message.type == "error" and not message.text.startswith(EXPECTED):
            faults.append(message.text)

    def make(**options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("console", note)
        return context

    yield make
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def page(new_context):
    return new_context().new_page()


@pytest.fixture
def chat(page, parrot):
    return ChatPage(page).open(parrot)


@pytest.fixture
def small_chat(page, two_parrots):
    chat = ChatPage(page).open(two_parrots)
    chat.model.select_option("sighted")
    return chat
