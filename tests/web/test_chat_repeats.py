"""A double click or a held key acts once."""

import time

import pytest
from playwright.sync_api import expect

from testing.browser import PHONE_WIDTH, ChatPage


def double_click(control):
    """As a hand does it: the page has changed by the time of the second click.

    In Firefox, Playwright makes every click a first one.
    """
    control.hover()
    page = control.page
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.evaluate("new Promise((done) => setTimeout(() => requestAnimationFrame(done), 30))")


def hold(page, key):
    for _ in range(4):
        page.keyboard.down(key)
        page.evaluate("new Promise(requestAnimationFrame)")
    page.keyboard.up(key)


@pytest.mark.chromium_only
def test_send_stop_and_delete(chat):
    chat.ask("First", replies=1)
    chat.new_chat()
    chat.field.fill("Second...")
    double_click(chat.button("Send"))
    expect(chat.texts).to_contain_text("Second..." + " la" * 30)
    expect(chat.button("Stop")).to_be_visible()
    chat.field.fill("Not yet")
    double_click(chat.button("Stop"))
    assert len(chat.sent()) == 2
    chat.chats.first.hover()
    double_click(chat.button("Delete").first)
    expect(chat.button("Undo")).to_have_count(1)
    expect(chat.chats).to_have_text(["First"])


@pytest.mark.chromium_only
def test_removing_an_image_and_regenerating_act_once_but_the_arrows_repeat(small_chat):
    chat = small_chat
    chat.attach((10, 10), (20, 10))
    double_click(chat.button("Remove image 1"))
    expect(chat.page.locator(".previews img")).to_have_js_property("naturalWidth", 20)
    chat.ask("{n}", replies=4)
    double_click(chat.button("Regenerate"))
    expect(chat.button("2")).to_have_attribute("aria-current", "true")
    double_click(chat.button("Next"))
    expect(chat.button("4")).to_have_attribute("aria-current", "true")


@pytest.mark.firefox
def test_held_keys(chat):
    chat.ask("Reply {n}", replies=4)
    chat.field.fill("Not yet")
    chat.button("Regenerate").focus()
    hold(chat.page, "Enter")
    expect(chat.texts).to_have_text(["Reply 2"])
    expect(chat.field).to_have_value("Not yet")
    chat.send("On...", replies=1)
    chat.button("Edit").first.focus()
    hold(chat.page, "Enter")
    expect(chat.editor).to_be_focused()
    hold(chat.page, "Escape")
    expect(chat.editor).to_be_hidden()
    expect(chat.button("Stop")).to_be_visible()
    assert len(chat.sent()) == 2


@pytest.mark.chromium_only
def test_a_double_tap_on_send(new_context, parrot):
    page = new_context(**PHONE_WIDTH, is_mobile=True, has_touch=True).new_page()
    chat = ChatPage(page).open(parrot)
    chat.field.fill("On...")
    box = chat.button("Send").bounding_box()
    touch, began = page.context.new_cdp_session(page), time.time()
    point = {"x": box["x"] + 20, "y": box["y"] + 20}
    for step, (kind, points) in enumerate([("touchStart", [point]), ("touchEnd", [])] * 2):
        event = {"type": kind, "touchPoints": points, "timestamp": began + 0.06 * step}
        touch.send("Input.dispatchTouchEvent", event)
    expect(chat.texts).to_contain_text("On..." + " la" * 30)
    expect(chat.button("Stop")).to_be_visible()
