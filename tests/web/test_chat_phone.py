import re

import pytest
from playwright.sync_api import expect

from testing.browser import PHONE_WIDTH, ChatPage, contents
from testing.processes import wait_for

PHONE = {**PHONE_WIDTH, "is_mobile": True, "has_touch": True}


@pytest.fixture
def chat(new_context, parrot):
    return ChatPage(new_context(**PHONE_WIDTH).new_page()).open(parrot)


@pytest.mark.chromium_only
def test_a_phone_swipes_by_touch_and_nothing_is_wider_than_its_screen(new_context, parrot):
    page = new_context(**PHONE, color_scheme="dark").new_page()
    chat = ChatPage(page).open(parrot)
    chat.ask(f"Reply {{n}} {'x' * 60}\n\n```\n{'wide ' * 20}\n```", replies=8)
    assert page.locator("#scroller").evaluate("e => e.scrollWidth <= innerWidth")
    expect(page.locator("body")).to_have_css("background-color", re.compile(r"rgb\(\d\d, "))
    y = chat.texts.bounding_box()["y"] + 10
    touch = page.context.new_cdp_session(page)

    def swipe():
        for kind, xs in (("Start", [300]), ("Move", [200]), ("Move", [100]), ("End", [])):
            points = [{"x": x, "y": y} for x in xs]
            touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        page.evaluate("new Promise(requestAnimationFrame)")
        return "Reply 1" not in chat.texts.inner_text()

    wait_for(swipe, "a swipe")  # on a loaded machine, one may be so slow that it is a long press
    expect(chat.texts).to_contain_text("Reply 2")
    expect(chat.chats).to_be_hidden()
    chat.button("Chats").click()
    page.get_by_role("link", name="New chat").click()
    expect(chat.replies).to_have_count(0)
    expect(chat.chats).to_be_hidden()


@pytest.mark.firefox
def test_side_by_side_goes_on_from_the_reply_in_view(chat):
    chat.ask("Reply {n}.", replies=4)
    chat.button("3").click()
    chat.button("Side by side").click()
    expect(chat.texts.nth(2)).to_be_in_viewport(ratio=1)
    for place in (3, 0, 1):
        chat.texts.nth(place).evaluate("text => text.scrollIntoView({ inline: 'center' })")
        expect(chat.button(str(place + 1))).to_have_attribute("aria-current", "true")
        expect(chat.texts.nth(place)).to_be_in_viewport(ratio=1)
    assert contents(chat.ask("More.", replies=1)) == ["Reply {n}.", "Reply 2.", "More."]
    expect(chat.texts).to_have_text(["Reply 2.", "More."])


def test_turning_the_phone_keeps_the_chosen_reply_in_view(chat):
    chat.ask("Reply {n}.", replies=3)
    chat.button("Side by side").click()
    chat.page.set_viewport_size({"width": 700, "height": 360})
    chat.button("3").click()
    expect(chat.page.locator(".card.chosen").last).to_contain_text("Reply 3, chosen")
    chat.page.set_viewport_size(PHONE_WIDTH["viewport"])
    expect(chat.texts.last).to_be_in_viewport(ratio=1)
    assert contents(chat.ask("More."))[1] == "Reply 3."


def test_wide_formulas_scroll_by_themselves(chat):
    wide = "+".join("x" * 30)
    chat.ask(f"${wide}$\n\n$${wide}$$", replies=1)
    expect(chat.texts.locator("math")).to_have_count(2)
    assert chat.page.locator("#scroller").evaluate("e => e.scrollWidth <= e.clientWidth")
    expect(chat.texts.locator("math").last.locator("mi").first).to_be_in_viewport()


def test_the_keyboard_opens_and_closes_the_list_of_chats(chat):
    chat.button("Chats").press("Enter")
    expect(chat.page.get_by_role("link", name="New chat")).to_be_focused()
    expect(chat.page.get_by_role("main", include_hidden=True)).to_have_attribute("inert", "")
    chat.page.keyboard.press("Escape")
    expect(chat.button("Chats")).to_be_focused()


@pytest.mark.firefox
def test_tab_passes_replies_side_by_side_without_choosing_another(chat):
    chat.ask("Reply {n}.", replies=3)
    chat.button("Side by side").press("Enter")
    while not chat.field.evaluate("field => field === document.activeElement"):
        chat.page.keyboard.press("Tab")
    expect(chat.button("3")).to_have_attribute("data-state", "unseen")
    assert contents(chat.ask("More."))[1] == "Reply 1."


def test_send_stays_on_the_screen_above_a_phones_keyboard(small_chat):
    small_chat.page.set_viewport_size({"width": 360, "height": 380})
    small_chat.attach(*[(10, 10)] * 8)
    small_chat.field.fill("line\n" * 8)
    expect(small_chat.button("Send")).to_be_in_viewport(ratio=1)


def test_the_focus_goes_on_from_stop_when_the_reply_ends(chat):
    chat.set(max_tokens=300)
    chat.send("On...", replies=1)
    chat.button("Stop").focus()
    chat.wait()
    expect(chat.field).to_be_focused()
