"""Chromium and Firefox, and the chat page as a user works it."""

import base64
import io
import json
import shutil

from PIL import Image
from playwright.sync_api import expect

# It only ends a hang; it is no measure of speed.
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)

PHONE_WIDTH = {"viewport": {"width": 360, "height": 700}}
FIREFOX_PREFERENCES = {
    # No name is looked up, so its updates and other services reach nothing. Tests use 127.0.0.1.
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "dom.push.connection.enabled": False,
    # Without a screen it would find no mouse. This is one that is fine and can hover.
    "ui.primaryPointerCapabilities": 6,
    "ui.allPointerCapabilities": 6,
    # A process for each site, and spare ones, only slow the tests.
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
}
# Over BiDi, Playwright does not get a request's body.
NOTE_BODIES = """{
  const fetch = window.fetch;
  window.bodies = [];
  window.fetch = (path, options) => {
    if (String(path).endsWith("chat/completions")) bodies.push(options.body);
    return fetch(path, options);
  };
}"""


def chromium(playwright, path=None, **options):
    """By default its headless shell, which costs half as much: Debian's, or else Playwright's."""
    path = path or shutil.which("chromium-headless-shell")
    return playwright.chromium.launch(executable_path=path, **options)


def firefox(playwright, **options):
    """Debian's, which is driven over WebDriver BiDi, or else Playwright's."""
    path = shutil.which("firefox-esr")
    return playwright.firefox.launch(
        channel=path and "moz-firefox",
        executable_path=path,
        firefox_user_prefs=FIREFOX_PREFERENCES,
        **options,
    )


def photo(size, orientation=1):
    """As a phone saves it: with a tag that says how to turn it."""
    data, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", size, "red").save(data, "JPEG", exif=exif)
    return data.getvalue()


def contents(body):
    """Of a request's messages. One with images is a list of their sizes, and then its text."""

    def part(given):
        if given["type"] == "text":
            return given["text"]
        data = base64.b64decode(given["image_url"]["url"].split(",")[1])
        return Image.open(io.BytesIO(data)).size

    found = [message["content"] for message in body["messages"]]
    return [one if isinstance(one, str) else [part(given) for given in one] for one in found]


class ChatPage:
    def __init__(self, page):
        self.page = page
        page.add_init_script(NOTE_BODIES)
        self.field = page.get_by_role("textbox", name="Message", exact=True)
        self.editor = page.get_by_role("textbox", name="Edit the message")
        self.model = page.get_by_role("combobox", name="Model")
        self.status = page.locator("#status")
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

    def new_chat(self):
        self.page.get_by_role("link", name="New chat").click()
        expect(self.questions).to_have_count(0)

    def setting(self, name):
        return self.page.locator(f"#settings [name={name}]")

    def attach(self, *sizes, to="#composer"):
        """Returns once they are shown."""
        shown = self.page.locator(f"{to} .previews img")
        count = shown.count() + len(sizes)
        files = [{"name": "a.jpg", "mimeType": "image/jpeg", "buffer": photo(s)} for s in sizes]
        self.page.locator(f"{to} [type=file]").set_input_files(files)
        expect(shown).to_have_count(count)

    def send(self, text, replies=None):
        """Returns the request's body."""
        if replies:
            self.page.get_by_label("Replies at once").select_option(str(replies))
        self.field.fill(text)
        return self.request_after(self.button("Send").click)

    def sent(self):
        """The bodies of the requests for replies, since the page was loaded."""
        return [json.loads(body) for body in self.page.evaluate("bodies")]

    def request_after(self, act):
        with self.page.expect_request("**/chat/completions"):
            act()
        return self.sent()[-1]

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
            self.setting(name).fill(str(value))
        self.button("Done").click()
