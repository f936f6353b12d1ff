import pytest
from playwright.sync_api import expect

from testing.browser import contents

DECIMALS = {
    **dict.fromkeys(
        ["0,7", "0.7", ",7", ".7", " 0,70 ", "+0.7", "7e-1", "０．７", "٠٫٧", "۰٫۷"], 0.7
    ),
    **{"1,": 1, "1,050": 1.05, "−1": -1},
    **dict.fromkeys(["0,7,1", "0 7", "70%", "0x10", "1e", "-", "warm", "Infinity"]),
}
WHOLE = {
    **dict.fromkeys(["4096", "4,096", "4.096", "4 096", "4\u202f096", "4'096", "4096,0"], 4096),
    **{"1,000,000": 1_000_000, "1e3": 1000},
    **dict.fromkeys(["4,5", "0,100", "1,000.500", "4k", "40 96"]),
}


def test_numbers_are_read_as_people_type_them(chat):
    script = """async ([texts, isWhole]) => {
      const { parseNumber } = await import("./web/chat/numbers.js");
      return JSON.parse(JSON.stringify(texts.map((text) => parseNumber(text, isWhole))));
    }"""
    for wanted in (DECIMALS, WHOLE):
        read = chat.page.evaluate(script, [list(wanted), wanted is WHOLE])
        assert dict(zip(wanted, read, strict=True)) == wanted


@pytest.mark.firefox
def test_every_field_takes_a_comma_and_shows_what_is_sent(chat):
    typed = {"temperature": "0,7", "top_p": "0,9", "min_p": ",1", "repeat_penalty": "1,1"}
    typed |= {"dry_multiplier": "0,8", "top_k": "1.000", "max_tokens": "2,000", "seed": "12 345"}
    meant = dict(zip(typed, [0.7, 0.9, 0.1, 1.1, 0.8, 1000, 2000, 12345], strict=True))
    chat.button("Settings").click()
    for name, text in typed.items():
        chat.setting(name).clear()
        chat.setting(name).press_sequentially(text)
    chat.page.keyboard.press("Enter")
    chat.page.reload()
    body = chat.ask("Hello", replies=1)
    assert {name: body[name] for name in meant} == meant
    assert {name: float(chat.setting(name).input_value()) for name in meant} == meant


def test_a_wrong_value_is_named_and_nothing_is_applied_with_it(chat):
    chat.set(system="Be brief.", top_p="7", top_k="4,5", extra='{"typical_p": 0,9}')
    dialog = chat.page.get_by_role("dialog")
    expect(dialog).to_contain_text("Top-p is “7”. Give a number from 0 to 1")
    expect(dialog).to_contain_text("Top-k is “4,5”. Give a whole number")
    expect(dialog).to_contain_text("no JSON object")
    chat.page.keyboard.press("Escape")
    body = chat.ask("Hello", replies=1)
    assert contents(body) == ["Hello"]
    assert not {"top_p", "top_k", "typical_p"} & body.keys()


@pytest.mark.firefox
def test_what_was_half_typed_is_kept_but_not_applied(chat):
    chat.button("Settings").click()
    chat.setting("system").fill("You are a")
    chat.setting("max_tokens").fill("1")
    chat.page.keyboard.press("Escape")
    chat.page.reload()
    expect(chat.page.get_by_text("not applied until")).to_be_visible()
    body = chat.ask("Hello", replies=1)
    assert (contents(body), body.get("max_tokens")) == (["Hello"], None)
    chat.set(max_tokens=100)
    expect(chat.page.get_by_text("not applied until")).to_be_hidden()
    body = chat.ask("Again")
    assert (contents(body)[0], body["max_tokens"]) == ("You are a", 100)


def test_reset_leaves_the_texts_and_can_be_discarded(chat):
    chat.set(system="Be brief.", temperature=1.5, extra="{“typical_p”: 0.9}")
    for way_out, temperature in (("Discard changes", 1.5), ("Done", 0.7)):
        chat.button("Settings").click()
        chat.button("Reset the numbers").click()
        chat.button(way_out).click()
        body = chat.ask("Hello", replies=1)
        assert (contents(body)[0], body["typical_p"]) == ("Be brief.", 0.9)
        assert body["temperature"] == temperature


def test_a_setting_that_another_overrides_says_so(chat):
    chat.set(extra='{"temperature": 0, "model": "other"}')
    notes = chat.page.locator("#settings-notes")
    expect(notes).to_contain_text('"temperature" is sent, not Temperature')
    expect(notes).to_contain_text('"model" is not sent')
    count = chat.page.get_by_label("Replies at once")
    expect(count).to_have_value("1")
    expect(chat.model).to_be_visible()
    body = chat.ask("Hello")
    assert (body["temperature"], body["model"], body["n"]) == (0, "parrot", 1)
    chat.set(extra="")
    expect(count).to_have_value("3")
