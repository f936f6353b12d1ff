"""Nothing that was typed or attached is lost before it is sent."""

import pytest
from playwright.sync_api import expect

from testing.browser import ChatPage, contents, photo
from testing.processes import wait_for

# Reading an image ends only when the test says so.
SLOW_IMAGES = """() => {
  const read = createImageBitmap.bind(window);
  const allowed = new Promise((resolve) => (window.allowImages = resolve));
  window.createImageBitmap = (file) => allowed.then(() => read(file));
}"""


def previews(chat, within="#composer"):
    return chat.page.locator(f"{within} .previews img")


@pytest.mark.firefox
def test_each_chat_keeps_its_draft_and_its_edit_through_a_switch_and_a_reload(small_chat):
    chat = small_chat
    chat.ask("First", replies=1)
    chat.button("Edit").first.click()
    chat.editor.fill("Changed")
    chat.attach((10, 10), to=".editor")
    chat.attach((20, 10))
    chat.field.fill("For the first")
    chat.new_chat()
    expect(chat.field).to_be_empty()
    expect(previews(chat)).to_have_count(0)
    chat.attach((30, 10))
    chat.field.fill("For a new one")
    chat.page.reload()
    expect(chat.field).to_have_value("For a new one")
    assert contents(chat.request_after(chat.button("Send").click)) == [[(30, 10), "For a new one"]]
    chat.chats.last.click()
    expect(chat.editor).to_have_value("Changed")
    edited = chat.request_after(lambda: chat.editor.press("Enter"))
    assert contents(edited) == [[(10, 10), "Changed"]]
    chat.wait()
    assert contents(chat.request_after(chat.button("Send").click))[2] == [(20, 10), "For the first"]
    chat.page.reload()
    expect(chat.questions).to_have_count(2)
    expect(chat.field).to_be_empty()
    expect(previews(chat)).to_have_count(0)


def test_an_edit_removes_an_image_and_the_old_version_keeps_it(small_chat):
    chat = small_chat
    chat.attach((10, 10), (20, 10))
    chat.ask("Look", replies=1)
    chat.button("Edit").first.click()
    chat.button("Remove image 1").click()
    assert contents(chat.request_after(lambda: chat.editor.press("Enter"))) == [[(20, 10), "Look"]]
    chat.button("Previous").click()
    expect(chat.questions.locator("img")).to_have_count(2)


def test_an_open_edit_holds_up_what_follows_and_survives_a_swipe_and_escape(chat):
    chat.ask("Reply {n}", replies=2)
    chat.button("Edit").last.click()
    chat.editor.fill("My words")
    chat.field.fill("More")
    expect(chat.page.get_by_text("An earlier message is being edited")).to_be_visible()
    expect(chat.button("Send")).to_be_disabled()
    chat.button("Next").click()
    expect(chat.button("Send")).to_be_enabled()
    chat.button("Previous").click()
    chat.editor.press("Escape")
    expect(chat.texts).to_have_text(["Reply 1"])
    chat.button("Undo").click()
    chat.button("Save").click()
    body = chat.request_after(chat.button("Send").click)
    assert contents(body) == ["Reply {n}", "My words", "More"]


def test_an_image_that_is_still_being_read_goes_to_the_chat_that_it_was_given_to(small_chat):
    chat = small_chat
    chat.ask("First", replies=1)
    chat.field.fill("With an image")
    chat.page.evaluate(SLOW_IMAGES)
    file = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": photo((10, 10))}
    chat.page.locator("#composer [type=file]").set_input_files(file)
    expect(chat.button("Send")).to_be_disabled()
    chat.new_chat()
    chat.page.evaluate("allowImages()")
    assert contents(chat.ask("Without")) == ["Without"]
    chat.chats.last.click()
    expect(previews(chat)).to_have_count(1)


def test_tabs_share_a_draft_and_it_goes_and_comes_back_with_its_chat(chat):
    chat.ask("First", replies=1)
    other = ChatPage(chat.page.context.new_page()).open(chat.page.url)
    chat.field.fill("Precious")
    expect(other.field).to_have_value("Precious")
    chat.page.close()
    other.chats.hover()
    other.button("Delete").click()
    wait_for(lambda: "Precious" not in other.page.evaluate("JSON.stringify(localStorage)"))
    other.button("Undo").click()
    other.chats.click()
    expect(other.field).to_have_value("Precious")


def test_a_new_chats_draft_stays_with_its_tab_until_that_closes(chat, parrot):
    chat.field.fill("Precious")
    other = ChatPage(chat.page.context.new_page()).open(parrot)
    other.ask("Something else", replies=1)
    expect(chat.field).to_have_value("Precious")
    chat.page.close()
    expect(ChatPage(other.page.context.new_page()).open(parrot).field).to_have_value("Precious")


def test_undo_of_a_cancelled_edit_loses_no_later_one(chat):
    chat.ask("First", replies=1)
    chat.button("Edit").first.click()
    chat.editor.fill("One")
    chat.button("Cancel").click()
    chat.button("Edit").first.click()
    chat.editor.fill("Two")
    for text in ("One", "Two"):
        chat.button("Undo").press("Enter")
        expect(chat.editor).to_have_value(text)


def test_an_image_for_an_edit_that_was_cancelled_does_not_open_it_again(small_chat):
    chat = small_chat
    chat.ask("First", replies=1)
    chat.button("Edit").first.click()
    chat.page.evaluate(SLOW_IMAGES)
    file = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": photo((10, 10))}
    chat.page.locator(".editor [type=file]").set_input_files(file)
    chat.button("Cancel").click()
    chat.page.evaluate("allowImages()")
    chat.attach((20, 10))  # which is read after the first
    expect(chat.editor).to_be_hidden()


@pytest.mark.chromium_only
def test_a_tab_asks_before_it_closes_on_an_image_that_could_not_be_saved(page, two_parrots):
    page.goto(f"{two_parrots}/health")
    quota = {"origin": two_parrots, "quotaSize": 1}
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
    chat = ChatPage(page).open(two_parrots)
    chat.model.select_option("sighted")
    chat.field.click()
    chat.attach((10, 10))
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
