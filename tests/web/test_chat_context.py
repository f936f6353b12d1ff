"""The context is 400 bytes. A message takes one more than its text, and so does its reply."""

import pytest
from playwright.sync_api import expect

from testing.browser import contents

LEAVE_OUT, NEW_CHAT = "Leave out the oldest messages", "Ask in a new chat"
A, B, C, D = (letter * 39 for letter in "abcd")
LONG = "e" * 99


@pytest.fixture
def chat(small_chat):
    """With 320 bytes used."""
    for text in (A, B, C, D):
        small_chat.ask(text, replies=1)
    return small_chat


def shown_as_sent(chat):
    return chat.page.locator(".turn[data-omission=''] .body")


@pytest.mark.firefox
def test_the_oldest_messages_are_left_out_as_shown(chat):
    chat.ask(LONG)
    expect(chat.replies.last).to_contain_text("This chat has filled the model's context.")
    chat.page.reload()
    # With the message's 100 bytes, half of the other 300 hold one exchange of 80, and not two.
    assert contents(chat.request_after(chat.button(LEAVE_OUT).click)) == [D, D, LONG]
    chat.wait()
    chat.page.reload()
    expect(shown_as_sent(chat)).to_contain_text([D, D, LONG, LONG])
    expect(shown_as_sent(chat)).to_have_count(4)
    assert contents(chat.ask("On")) == [D, D, LONG, LONG, "On"]
    chat.button("Send them again").click()
    assert contents(chat.ask("All"))[:2] == [A, A]


def test_a_reply_that_the_context_cut_off_is_finished(chat):
    chat.ask("e" * 59)
    expect(chat.replies.last).to_contain_text("This chat has filled the model's context.")
    assert contents(chat.request_after(chat.button(LEAVE_OUT).click))[-2:] == ["e" * 59, "e" * 20]
    expect(chat.texts.last).to_have_text("e" * 59)


def test_a_new_chat_carries_the_message_with_its_image(chat):
    chat.attach((10, 10))
    chat.ask(LONG)
    body = chat.request_after(chat.button(NEW_CHAT).click)
    assert (contents(body), body["model"]) == ([[(10, 10), LONG]], "sighted")
    expect(chat.chats).to_have_count(2)
    chat.page.go_back()
    expect(chat.questions).to_have_count(5)


def test_a_message_that_can_never_fit_is_kept_and_not_joined_to_the_next(small_chat):
    chat, huge = small_chat, "x" * 500
    chat.ask(huge, replies=1)
    expect(chat.replies).to_contain_text("This message is too long for the model.")
    expect(chat.button(LEAVE_OUT)).to_be_hidden()
    expect(chat.page.get_by_text("Not sent with later messages")).to_be_visible()
    assert contents(chat.ask(A)) == [A]
    chat.ask(huge)
    for tries, way_on in enumerate((LEAVE_OUT, NEW_CHAT), 1):
        chat.button(way_on).click()
        expect(chat.page.get_by_text("too long even alone")).to_have_count(tries)
    assert contents(chat.ask(B)) == [A, A, B]
    expect(chat.questions).to_have_text([huge, A, huge, B])


def test_a_body_over_the_limit_has_the_same_ways_on(small_chat):
    chat = small_chat
    chat.ask(A, replies=1)
    chat.page.route("**/chat/completions", lambda route: route.fulfill(status=413), times=1)
    chat.ask(B)
    assert contents(chat.request_after(chat.button(LEAVE_OUT).click)) == [B]


@pytest.mark.parametrize(
    ("text", "filler"), [("<think>hm...", "Its reasoning"), ("hi...", "This reply")]
)
def test_a_first_reply_that_fills_the_context_blames_no_message(small_chat, text, filler):
    small_chat.ask(text, replies=1)
    expect(small_chat.replies).to_contain_text(f"{filler} has filled the model's context.")
    expect(small_chat.button("Keep writing")).to_be_hidden()


def test_another_model_may_finish_a_reply_that_was_cut_off(chat):
    chat.ask("e" * 59)
    chat.model.select_option("blind")
    body = chat.request_after(chat.button("Keep writing").click)
    assert (body["model"], len(body["messages"])) == ("blind", 10)


def test_replies_from_before_room_was_made_cost_no_more_messages(chat):
    chat.ask("e" * 59, replies=3)
    sent = contents(chat.request_after(chat.button(LEAVE_OUT).click))
    chat.wait()
    assert contents(chat.request_after(chat.button("Regenerate").last.click)) == sent[:-1]
    chat.wait()
    chat.button("2").click()
    assert contents(chat.request_after(chat.button(LEAVE_OUT).click)) == sent
