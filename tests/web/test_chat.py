import re

import httpx
import pytest
from playwright.sync_api import expect

from testing.api import Api
from testing.browser import ChatPage, contents, photo
from testing.processes import wait_for


@pytest.mark.firefox
def test_eight_replies_are_swiped_compared_and_continued_from(chat):
    assert chat.ask("Reply {n}.", replies=8)["n"] == 8
    expect(chat.texts).to_have_text(["Reply 1."])
    chat.button("Next").click()
    expect(chat.texts).to_have_text(["Reply 2."])
    chat.button("Side by side").click()
    expect(chat.texts).to_have_text([f"Reply {n}." for n in range(1, 9)])
    chat.button("Continue from this").nth(4).click()
    assert contents(chat.ask("More.", replies=1)) == ["Reply {n}.", "Reply 5.", "More."]
    chat.button("1").click()
    expect(chat.texts).to_have_text(["Reply 1."])
    chat.button("5").click()
    expect(chat.texts).to_have_text(["Reply 5.", "More."])


def test_regenerate_shows_a_spare_and_asks_only_when_none_is_left(chat):
    chat.set(seed=7)
    chat.ask("Reply {n}.", replies=2)
    asked = []
    chat.page.on("request", lambda request: asked.append(request.url))
    chat.button("Regenerate").click()
    expect(chat.texts).to_have_text(["Reply 2."])
    assert not any("completions" in url for url in asked)
    body = chat.request_after(chat.button("Regenerate").click)
    assert contents(body) == ["Reply {n}."]
    assert body["seed"] != 7
    expect(chat.button("3")).to_have_attribute("aria-current", "true")
    chat.wait()
    # The fourth is unseen, but other settings made it.
    chat.set(system="Be brief.")
    assert contents(chat.request_after(chat.button("Regenerate").click))[0] == "Be brief."


def test_each_reply_has_its_own_figures_and_a_link_to_its_trace(chat, browser):
    with chat.page.expect_response("**/chat/completions") as response:
        chat.ask(f"{browser.browser_type.name:.7} " * 5, replies=2)  # not in the cache yet
    # Forty bytes and the end of the text.
    expect(chat.replies).to_contain_text(re.compile(r"41 tokens at [\d.,]+/s\s*prompt 41 at"))
    link = f"http://jaeger.test/trace/{response.value.headers['x-trace-id']}"
    expect(chat.replies.get_by_role("link", name="trace")).to_have_attribute("href", link)
    chat.ask("Again", replies=1)
    expect(chat.replies.last).to_contain_text(re.compile(r"[1-9]\d cached"))


@pytest.mark.firefox
def test_the_keyboard_alone_sends_swipes_and_stops(chat, parrot):
    keyboard = chat.page.keyboard
    expect(chat.field).to_be_focused()
    keyboard.type("Line")
    keyboard.press("Shift+Enter")
    keyboard.type("of {n}...")
    assert contents(chat.request_after(lambda: keyboard.press("Enter"))) == ["Line\nof {n}..."]
    expect(chat.texts).to_contain_text("of 1... la la")
    keyboard.press("ArrowRight")
    expect(chat.texts).to_contain_text("of 2... la la")
    keyboard.press("Escape")
    expect(chat.replies).to_contain_text("Stopped.")
    expect(chat.texts).to_contain_text("of 2... la la")
    wait_for(lambda: not Api(parrot).busy_slots(), "the slots to be free")


def test_the_page_follows_a_reply_until_the_reader_scrolls_away(chat):
    chat.send("line\n\n" * 40 + "...", replies=1)
    expect(chat.texts).to_contain_text("la la")
    expect(chat.button("Regenerate")).to_be_in_viewport()
    chat.page.locator("#scroller").evaluate("scroller => { scroller.scrollTop = 0; }")
    expect(chat.button("Jump to the end")).to_be_visible()
    height = chat.texts.bounding_box()["height"]
    wait_for(lambda: chat.texts.bounding_box()["height"] > height, "another line")
    assert chat.page.locator("#scroller").evaluate("scroller => scroller.scrollTop") == 0
    chat.button("Jump to the end").click()
    expect(chat.button("Regenerate")).to_be_in_viewport()


def test_an_edit_is_a_branch_and_the_old_one_stays(chat):
    chat.ask("First", replies=1)
    editor = chat.editor
    chat.button("Edit").first.click()
    editor.fill("Second")
    assert contents(chat.request_after(lambda: editor.press("Enter"))) == ["Second"]
    chat.wait()
    chat.button("Edit").last.click()
    editor.fill("My own words")
    chat.button("Save").click()
    assert contents(chat.ask("Go on")) == ["Second", "My own words", "Go on"]
    chat.button("Previous").first.click()
    expect(chat.texts).to_have_text(["First"])


@pytest.mark.parametrize("begins_as", ["cut off", "edited"])
def test_keep_writing_that_fails_and_then_succeeds_gives_the_text_once(chat, begins_as):
    chat.set(max_tokens=4)
    chat.ask("Cut this", replies=1)
    expect(chat.replies).to_contain_text("Cut off at the length limit.")
    if begins_as == "edited":
        chat.button("Edit").last.click()
        chat.editor.fill("Put ")
        chat.button("Save").click()
    begun = "Put " if begins_as == "edited" else "Cut "
    chat.set(max_tokens="")
    chat.page.route("**/chat/completions", lambda route: route.abort())
    for _ in range(2):
        chat.request_after(chat.button("Keep writing").click)
        expect(chat.replies).to_contain_text("cannot be reached")
    chat.page.unroute("**/chat/completions")
    assert contents(chat.request_after(chat.button("Keep writing").click)) == ["Cut this", begun]
    expect(chat.texts).to_have_text([f"{begun}this"])
    # The model's first try and the user's edit stay as they were.
    versions = chat.page.locator(".assistant .number")
    expect(versions).to_have_count(3 if begins_as == "edited" else 1)


def test_keep_writing_leaves_a_reply_that_has_been_answered_as_it_was(chat):
    chat.set(max_tokens=4)
    chat.ask("Cut this", replies=1)
    chat.ask("So")
    chat.set(max_tokens="")
    chat.button("Keep writing").click()
    expect(chat.texts).to_have_text(["Cut this"])
    chat.button("Previous").click()
    expect(chat.texts).to_have_text(["Cut", "So"])


def test_a_refusal_shows_once_and_regenerate_replaces_it(chat):
    chat.set(extra='{"top_p": 7}')
    chat.ask("Hello {n}", replies=2)
    expect(chat.replies).to_contain_text("`top_p` is 7")
    expect(chat.button("Next")).to_be_hidden()
    chat.set(extra="")
    chat.button("Regenerate").click()
    expect(chat.texts).to_have_text(["Hello 1"])
    expect(chat.page.locator(".number:visible")).to_have_count(2)


@pytest.mark.firefox
def test_streamed_markdown_ends_as_the_whole_text_renders(chat, parrot):
    text = (
        "# Größe 🦊\r\n\r\nSome **bold** words\n\n1. one\n\n2. two\n   - inner\n\n"
        "```python\ndef f():\n\n    return '<b>'\n```\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\nend"
    )
    chat.ask(text, replies=1)
    expect(chat.texts.locator("h1")).to_have_text("Größe 🦊")
    expect(chat.texts.locator("ol > li")).to_have_count(2)
    expect(chat.texts.locator("td").last).to_have_css("text-align", "right")
    colour = "element => getComputedStyle(element).color"
    assert chat.texts.get_by_text("def").evaluate(colour) != chat.texts.evaluate(colour)
    streamed = chat.texts.inner_html()
    chat.button("Copy the code").click()
    expect(chat.texts.locator(".icon.check")).to_be_visible()
    chat.field.press("Control+v")
    expect(chat.field).to_have_value("def f():\n\n    return '<b>'")
    chat.page.reload()
    expect(chat.texts.locator("h1")).to_be_visible()
    assert chat.texts.inner_html() == streamed


@pytest.mark.firefox
def test_formulas_are_typeset_and_prices_are_not(chat):
    rows = r"\begin{aligned} a + b &= \frac{1}{2} \\ c &= \boxed{3} \end{aligned}"
    chat.ask(f"For $5 and $10, \\(x^2\\) is `$y$`:\n\n$$\n{rows}\n$$\n\nDone", replies=1)
    expect(chat.texts.locator("math")).to_have_count(2)
    expect(chat.texts).to_contain_text(re.compile(r"For \$5 and \$10, x2 is \$y\$"))

    def box(symbol):
        return chat.texts.locator("math").last.get_by_text(symbol, exact=True).bounding_box()

    assert box("1")["y"] < box("2")["y"] - 5
    b, c = box("b"), box("c")
    assert b["x"] + b["width"] == pytest.approx(c["x"] + c["width"], abs=2)
    streamed = chat.texts.inner_html()
    chat.page.reload()
    expect(chat.texts.locator("math")).to_have_count(2)
    assert chat.texts.inner_html() == streamed


def test_text_never_runs_as_html_or_loads_anything(chat, parrot):
    markup = f'<img src="{parrot}/loaded" onerror="alert(1)"><script>alert(1)</script>'
    asked = []
    chat.page.on("request", lambda request: asked.append(request.url))
    chat.ask(f"{markup}\n\n![cat]({parrot}/loaded) [x](javascript:alert(1))", replies=1)
    for place in (chat.texts, chat.questions):
        expect(place).to_contain_text(markup)
        expect(place.locator("img, script, [href^=javascript]")).to_have_count(0)
    expect(chat.chats).to_contain_text("<img src=")
    expect(chat.texts.get_by_role("link", name="Image: cat")).to_be_visible()
    assert not any("loaded" in url for url in asked)
    for path in ("/", "/monitor"):
        policy = httpx.get(parrot + path).headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert not re.search(r"unsafe|\*|http", policy)


def test_text_is_shown_plain_while_it_cannot_be_rendered(chat):
    chat.page.route("**/pages/render", lambda route: route.abort())
    chat.ask("**one**\n\ntwo", replies=1)
    expect(chat.texts).to_have_text("**one** two")
    chat.page.unroute("**/pages/render")
    expect(chat.texts.locator("strong")).to_have_text("one")
    expect(chat.texts).to_have_text("one two")


def test_reasoning_is_collapsed_and_not_sent_back(chat):
    chat.ask("<think>Let me *see*.</think>The answer.", replies=1)
    expect(chat.texts).to_have_text(["The answer."])
    expect(chat.replies.locator("em")).to_be_hidden()
    chat.replies.get_by_text("Reasoning").click()
    expect(chat.replies.locator("em")).to_have_text("see")
    assert contents(chat.ask("Thanks"))[1] == "The answer."


def test_a_key_is_asked_for_and_a_dead_server_loses_no_text(page, processes):
    server = processes.parrot("--api-key", "s3cret")
    chat = ChatPage(page).open(server.ready())
    assert httpx.post(f"{server.url}/pages/render", json={"texts": []}).status_code == 401
    assert httpx.get(f"{server.url}/pages/state").status_code == 401
    page.get_by_label("API key", exact=True).fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("not accepted")
    page.get_by_label("API key", exact=True).fill(" Bearer s3cret ")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model")).to_have_value("parrot")
    page.reload()
    chat.send("Going on...", replies=1)
    expect(chat.texts).to_contain_text("Going on... la")
    server.kill()
    expect(chat.replies).to_contain_text("The connection broke")
    expect(chat.texts).to_contain_text("Going on... la")


def hand_over(chat, how, data):
    script = """(field, [how, bytes]) => {
      const files = new DataTransfer();
      files.items.add(new File([new Uint8Array(bytes)], "photo.jpg", { type: "image/jpeg" }));
      // Firefox takes no files in the constructor of a paste.
      const event = new Event(how, { bubbles: true });
      field.dispatchEvent(Object.assign(event, { clipboardData: files, dataTransfer: files }));
    }"""
    chat.field.evaluate(script, [how, list(data)])


@pytest.mark.parametrize("how", ["paste", "drop"])
def test_a_text_model_says_that_it_takes_no_images(chat, how):
    expect(chat.model).to_be_visible()
    hand_over(chat, how, photo((8, 8)))
    expect(chat.page.get_by_text("does not take images")).to_be_visible()
    expect(chat.button("Attach images")).to_be_hidden()


def test_images_are_picked_pasted_and_dropped(page, small_chat):
    chat = small_chat
    with page.expect_file_chooser() as chooser:
        chat.button("Attach images").click()
    files = {"large.jpg": photo((4096, 1024), orientation=6), "broken.jpg": b"not an image"}
    chooser.value.set_files(
        [{"name": name, "mimeType": "image/jpeg", "buffer": data} for name, data in files.items()]
    )
    expect(page.get_by_text('"broken.jpg" is no image')).to_be_visible()
    for number, how in enumerate(("paste", "drop", "paste"), 2):
        hand_over(chat, how, photo((10 * number, 10)))
        expect(page.get_by_alt_text(f"Image {number}")).to_be_visible()
    chat.button("Remove image 4").click()
    assert contents(chat.ask("Look.", replies=1)) == [[(512, 2048), (20, 10), (30, 10), "Look."]]
    expect(chat.texts).to_contain_text("Look.")
    expect(chat.questions.locator("img")).to_have_count(3)
