"""Chromium, and the chat page as a user works it."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

# It only ends a hang; it is no measure of speed.
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@contextlib.contextmanager
def chromium(path=None):
    """By default its headless shell, which costs half as much: Debian's, or else Playwright's."""
    with sync_playwright() as playwright:
        path = path or shutil.which("chromium-headless-shell")
        yield playwright.chromium.launch(executable_path=path)


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.field = page.get_by_role("textbox", name="Message", exact=True)
        self.replies = page.get_by_role("article", name="Reply")
        self.texts = self.replies.locator(".body > .markdown")
        self.questions = page.get_by_role("article", name="You").locator(".body")
        self.chats = page.get_by_role("navigation", name="Chats").get_by_role("link")

    def open(self, url):
        self.page.goto(url)
        expect(self.field).to_be_visible()
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text, replies=None):
        """Returns the request's body."""
        if replies:
            self.page.get_by_label("Replies at once").select_option(str(replies))
        self.field.fill(text)
        return self.request_after(self.button("Send").click)

    def request_after(self, act):
        with self.page.expect_request("**/chat/completions") as sent:
            act()
        return sent.value.post_data_json

    def ask(self, text, replies=None):
        body = self.send(text, replies)
        self.wait()
        return body

    def wait(self):
        """Until every reply has ended, and those that are shown are rendered."""
        self.page.evaluate("new Promise(requestAnimationFrame)")
        expect(self.button("Stop")).to_be_hidden()
        expect(self.page.locator("[aria-busy=true]:visible")).to_have_count(0)

    def set(self, **settings):
        self.button("Settings").click()
        for name, value in settings.items():
            self.page.locator(f"#settings [name={name}]").fill(str(value))
        self.button("Done").click()
