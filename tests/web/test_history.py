import contextlib
import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from testing.browser import ChatPage, contents
from testing.processes import wait_for

# Every later version must still open this file. Never change it.
SAMPLE = Path(__file__).with_name("chats-v1.json")
# What the page of version 0.1.0 left in a browser, and then showed and sent. Never change it.
RELEASED = Path(__file__).with_name("storage-v1.json")
KINDS = ("chats", "messages", "marks")

# Written out here, so that it stays version 1's layout whatever the page does later.
SEED = """([version, records]) => new Promise((resolve) => {
  const opening = indexedDB.open("bellpull", version);
  opening.onupgradeneeded = () => {
    for (const kind of ["chats", "messages", "marks"]) {
      if (opening.result.objectStoreNames.contains(kind)) continue;
      const store = opening.result.createObjectStore(kind, { keyPath: "id" });
      if (kind !== "chats") store.createIndex("chat", "chat");
      for (const record of records[kind]) store.put(record);
    }
  };
  opening.onsuccess = () => resolve(opening.result.close());
})"""
STORED = """() => new Promise((resolve) => {
  indexedDB.open("bellpull").onsuccess = ({ target: { result: database } }) => {
    const reading = database.transaction("messages").objectStore("messages").getAll();
    reading.onsuccess = () => resolve([database.version, reading.result]);
    database.close();
  };
})"""
# The read of a chat ends only once another tab has saved the reply "More".
SLOW_READ = """
const { set } = Object.getOwnPropertyDescriptor(IDBTransaction.prototype, "oncomplete");
Object.defineProperty(IDBTransaction.prototype, "oncomplete", {
  set(end) {
    const isOfChat = this.mode === "readonly" && this.objectStoreNames.length > 1;
    set.call(this, isOfChat ? () => (window.endRead = end) : end);
  },
});
window.tabs = new BroadcastChannel("bellpull.chats.v1");
tabs.onmessage = ({ data }) => {
  const isLast = (m) => m.role === "assistant" && m.content === "More" && m.state === "done";
  if (data.messages.some(isLast)) setTimeout(endRead, 50);
};"""


def sample():
    return json.loads(SAMPLE.read_text())


def by_id(records):
    return {record["id"]: record for record in records}


def seed(page, url, version):
    page.goto(f"{url}/health")
    page.evaluate(SEED, [version, sample()])


@pytest.fixture
def export(downloads):
    """Firefox tells Playwright of no download that a script makes, so this watches the folder."""

    def saved():
        with contextlib.suppress(ValueError, OSError):  # it is still being written
            return [json.loads(path.read_text()) for path in downloads.iterdir()]

    def run(chat):
        for path in downloads.iterdir():
            path.unlink()
        chat.button("Export").last.click()
        return wait_for(saved, "the download")[0]

    return run


def import_text(chat, text):
    file = {"name": "chats.json", "mimeType": "application/json", "buffer": text.encode()}
    chat.page.locator("#import-file").set_input_files(file)


@pytest.mark.parametrize("source", ["database", "file"])
def test_version_1_opens(page, parrot, export, source):
    if source == "database":
        seed(page, parrot, 1)
    chat = ChatPage(page).open(parrot)
    if source == "file":
        import_text(chat, "\ufeff" + SAMPLE.read_text())
    expect(chat.chats).to_have_text(["Name a fruit 🍐", "What is this?"])
    exported = export(chat)
    assert all(by_id(exported[kind]) == by_id(sample()[kind]) for kind in KINDS)
    chat.chats.first.click()
    expect(chat.texts).to_have_text(["A pear.", "A qui"])
    figures = [
        "smol",
        "5 tokens at 44.3/s",
        "prompt 20 at 512/s",
        "16 cached",
        "expert hits 75%",
        "trace",
    ]
    expect(chat.replies.first.locator(".figures > *")).to_have_text(figures)
    expect(chat.replies.last).to_contain_text("Unfinished")
    expect(chat.button("3")).to_have_attribute("title", "Not seen yet")
    chat.chats.last.click()
    expect(chat.questions.locator("img")).to_have_js_property("naturalWidth", 1)


@pytest.mark.firefox
def test_what_the_released_page_stored_opens_whole(page, processes, export):
    released = json.loads(RELEASED.read_text())
    url = processes.parrot("--vision").ready()
    page.goto(f"{url}/health")
    page.evaluate(SEED, [1, released["indexedDB"]])
    for area in ("localStorage", "sessionStorage"):
        page.evaluate(f"items => void Object.assign({area}, items)", released[area])
    [first] = [one for one in released["indexedDB"]["chats"] if one["title"].startswith("Reply")]
    chat = ChatPage(page).open(f"{url}/#{first['id']}")
    expect(chat.texts).to_have_text(released["shown"])
    exported = export(chat)
    assert all(by_id(exported[kind]) == by_id(released["indexedDB"][kind]) for kind in KINDS)
    assert chat.request_after(chat.button("Send").click) == released["next_request"]


def test_an_import_that_adds_to_the_open_chat_is_shown_and_sent(chat):
    earlier = sample()
    earlier["messages"], earlier["marks"] = earlier["messages"][:2], earlier["marks"][:1]
    earlier["messages"][1]["content"] = "An app"
    import_text(chat, json.dumps(earlier))
    chat.chats.first.click()
    expect(chat.texts).to_have_text(["An app"])
    import_text(chat, SAMPLE.read_text())
    expect(chat.page.get_by_text("and 7 messages of chats that were here")).to_be_visible()
    expect(chat.texts).to_have_text(["A pear.", "A qui"])
    body = chat.ask("More", replies=1)
    assert contents(body) == ["Name a fruit 🍐", "A **pear**.", "Another.", "A qui", "More"]
    import_text(chat, json.dumps(earlier))
    chat.button("1").click()
    expect(chat.texts).to_have_text(["An apple."])


def test_a_reply_that_grew_in_two_ways_is_imported_as_a_branch_with_what_follows_it(chat):
    here = sample()
    here["messages"], here["marks"] = here["messages"][:3], here["marks"][:1]
    here["messages"][2]["content"] = "A plum."
    for text in (json.dumps(here), SAMPLE.read_text(), SAMPLE.read_text()):
        import_text(chat, text)
    expect(chat.page.locator(".notice")).to_have_count(3)
    chat.chats.first.click()
    expect(chat.texts).to_have_text(["A plum."])
    chat.button("Next").click()
    expect(chat.texts).to_have_text(["A pear.", "A qui"])
    expect(chat.page.locator(".numbers").nth(1).get_by_role("button")).to_have_count(4)


def test_a_bad_file_is_refused_whole_and_an_old_one_overwrites_nothing(chat):
    damaged = sample()
    damaged["messages"][6]["images"] = ["http://pictures.test/a.png"]
    refused = {
        "not complete JSON": SAMPLE.read_text()[:200],
        "It has no chats": "null",
        "version 2, and this page reads 1": json.dumps(sample() | {"version": 2}),
        "Messages[6].images is damaged": json.dumps(damaged),
    }
    for message, text in refused.items():
        import_text(chat, text)
        expect(chat.page.get_by_text(message)).to_be_visible()
    expect(chat.chats).to_have_count(0)
    import_text(chat, SAMPLE.read_text())
    chat.page.once("dialog", lambda dialog: dialog.accept("Renamed"))
    chat.chats.first.hover()
    chat.button("Rename").click()
    import_text(chat, SAMPLE.read_text())
    expect(chat.page.get_by_text("Imported 0 new chats.")).to_be_visible()
    expect(chat.chats).to_have_text(["Renamed", "What is this?"])


def test_a_reload_in_the_middle_keeps_every_reply_as_far_as_it_was_seen(chat):
    chat.send("Reply {n}...", replies=2)
    expect(chat.texts).to_contain_text("la la la")
    seen = chat.texts.inner_text().strip()
    chat.page.reload()
    expect(chat.texts).to_contain_text(seen)
    expect(chat.replies).to_contain_text(re.compile("Unfinished|The connection broke"))
    chat.button("Next").click()
    expect(chat.texts).to_contain_text("Reply 2... la")


def test_two_tabs_that_write_to_one_chat_lose_nothing(chat):
    chat.ask("Start", replies=1)
    other = ChatPage(chat.page.context.new_page()).open(chat.page.url)
    expect(other.texts).to_have_text(["Start"])
    chat.send("From the first...")
    expect(other.texts.last).to_contain_text("From the first... la")
    other.page.get_by_role("article", name="You").last.get_by_label("Edit").click()
    other.page.get_by_label("Edit the message").fill("From the second")
    other.page.keyboard.press("Enter")
    expect(other.texts).to_have_text(["Start", "From the second"])
    chat.button("Stop").click()
    expect(chat.replies.last).to_contain_text("Stopped.")
    chat.button("Next").click()
    expect(chat.texts).to_have_text(["Start", "From the second"])
    other.page.reload()
    other.button("1").click()
    expect(other.replies.last).to_contain_text("From the first... la")
    expect(other.replies.last).to_contain_text("Stopped.")


def test_a_tab_shows_what_another_saved_while_it_was_reading_the_chat(chat):
    chat.ask("Start", replies=1)
    other = ChatPage(chat.page.context.new_page())
    other.page.add_init_script(SLOW_READ)
    other.page.goto(chat.page.url)
    wait_for(lambda: other.page.evaluate("'endRead' in window"))
    chat.ask("More")
    expect(other.texts).to_have_text(["Start", "More"])


def test_a_deleted_chat_stops_streaming_and_can_be_brought_back(page, parrot):
    page.clock.install()
    chat = ChatPage(page).open(parrot)
    chat.send("Keep me...", replies=2)
    expect(chat.texts).to_contain_text("Keep me... la")
    chat.chats.hover()
    chat.button("Delete").click()
    expect(chat.button("Undo")).to_be_visible()
    expect(chat.replies).to_have_count(0)
    assert chat.page.evaluate(STORED) == [1, []]
    page.clock.fast_forward(15_000)  # other notices are gone by then
    chat.button("Undo").press("Enter")
    expect(chat.field).to_be_focused()
    chat.chats.click()
    expect(chat.texts).to_contain_text("Keep me... la")


@pytest.mark.chromium_only
def test_a_full_store_is_announced_and_caught_up_with_later(page, parrot, export):
    quota = page.context.new_cdp_session(page)
    page.goto(f"{parrot}/health")
    quota.send("Storage.overrideQuotaForOrigin", {"origin": parrot, "quotaSize": 1})
    chat = ChatPage(page).open(parrot)
    chat.ask("Precious", replies=1)
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    assert [message["content"] for message in export(chat)["messages"]] == ["Precious"] * 2
    quota.send("Storage.overrideQuotaForOrigin", {"origin": parrot})
    expect(page.get_by_role("alert")).to_be_hidden()
    page.reload()
    expect(chat.texts).to_have_text(["Precious"])


@pytest.mark.parametrize("is_open_already", [False, True])
def test_a_newer_version_is_left_untouched(page, parrot, export, is_open_already):
    newer = page.context.new_page()
    seed(newer, parrot, 1 if is_open_already else 2)
    chat = ChatPage(page).open(parrot)
    seed(newer, parrot, 2)
    expect(page.get_by_role("alert")).to_contain_text("A newer Bellpull")
    chat.ask("Still works", replies=1)
    assert export(chat)["messages"][-1]["content"] == "Still works"
    version, messages = newer.evaluate(STORED)
    assert (version, by_id(messages)) == (2, by_id(sample()["messages"]))
