import signal

import httpx
import pytest
from playwright.sync_api import expect

from testing.api import Api
from testing.browser import ChatPage, contents
from testing.processes import free_port


def test_a_model_of_a_folder_is_picked_and_loads_only_when_it_is_asked(
    page, processes, tmp_path, tiny, minilm
):
    (folder := tmp_path / "models").mkdir()
    for name, model in (("a", tiny), ("b", tiny), ("an-encoder", minilm)):
        (folder / name).symlink_to(model)
    api = Api(processes.bellpull("serve", "--models-dir", folder).ready())
    chat, choice = ChatPage(page).open(api.url), page.locator("#model")
    expect(choice.get_by_role("option")).to_have_text(["a (not loaded)", "b (not loaded)"])
    choice.select_option("b")
    chat.set(max_tokens=4)
    assert chat.ask("Hello.", replies=1)["model"] == "b"
    expect(chat.replies).to_contain_text("4 tokens")
    listed = api.get("/v1/models")["data"]
    assert [model["id"] for model in listed if model["status"]["value"] == "loaded"] == ["b"]
    expect(choice.get_by_role("option").last).to_have_text("b")
    page.reload()
    expect(choice).to_have_value("b")


def writers(chat):
    return chat.replies.get_by_title("Model")


def change_the_list(chat, url, change):
    """From its next look on, the page is told of other models."""
    listed = httpx.get(f"{url}/v1/models").json()
    change(listed)
    chat.page.route("**/v1/models", lambda route: route.fulfill(json=listed))
    chat.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@pytest.mark.firefox
def test_each_chat_keeps_its_model_and_each_reply_names_its_own(small_chat):
    chat = small_chat
    assert chat.ask("One", replies=1)["model"] == "sighted"
    chat.new_chat()
    chat.model.select_option("blind")
    assert chat.ask("Two")["model"] == "blind"
    chat.chats.last.click()
    expect(chat.model).to_have_value("sighted")
    chat.page.reload()
    expect(chat.model).to_have_value("sighted")
    chat.model.select_option("blind")
    assert chat.ask("Three")["model"] == "blind"
    expect(writers(chat)).to_have_text(["sighted", "blind"])


def test_a_model_without_images_is_sent_none_and_the_page_says_so(small_chat):
    chat = small_chat
    chat.attach((10, 10))
    chat.model.select_option("blind")
    expect(chat.page.get_by_text("blind does not take images")).to_be_visible()
    expect(chat.button("Send")).to_be_disabled()
    chat.model.select_option("sighted")
    chat.ask("Look", replies=1)
    chat.model.select_option("blind")
    expect(chat.page.get_by_text("Its images are not sent")).to_be_visible()
    assert contents(chat.ask("And?"))[0] == "Look"
    chat.model.select_option("sighted")
    expect(chat.page.get_by_text("Its images are not sent")).to_be_hidden()
    assert contents(chat.ask("Now?"))[0] == [(10, 10), "Look"]


def test_a_chat_whose_model_is_gone_waits_for_a_choice(small_chat, two_parrots):
    def rename(listed):
        next(model for model in listed["data"] if model["id"] == "sighted")["id"] = "newer"

    chat = small_chat
    chat.ask("One", replies=1)
    change_the_list(chat, two_parrots, rename)
    expect(chat.status).to_have_text("sighted is not served now. Choose another model.")
    chat.field.fill("Two")
    chat.field.press("Enter")
    chat.button("Regenerate").click()
    assert len(chat.sent()) == 1
    chat.model.select_option("blind")
    assert contents(chat.request_after(chat.button("Send").click)) == ["One", "One", "Two"]


@pytest.mark.parametrize(
    ("status", "capability", "said"),
    [
        ({"value": "loading"}, "completion", "parrot is loading"),
        ({"value": "unloaded", "failed": True}, "completion", "parrot could not be loaded"),
        ({"value": "loaded"}, "rerank", "No model here generates text"),
    ],
)
def test_a_model_that_cannot_reply_now_is_named(chat, parrot, status, capability, said):
    def change(listed):
        listed["data"][0]["status"], listed["models"][0]["capabilities"] = status, [capability]

    expect(chat.model).to_be_visible()
    change_the_list(chat, parrot, change)
    expect(chat.status).to_contain_text(said)


def test_a_frozen_server_and_then_one_with_another_model_are_noticed(page, processes):
    port = free_port()
    server = processes.parrot("--port", port)
    chat = ChatPage(page).open(server.ready())
    chat.send("On...", replies=1)
    expect(chat.texts).to_contain_text("On... la")
    server.signal(signal.SIGSTOP)
    expect(chat.status).to_contain_text("The server is not answering")
    frozen = chat.texts.inner_text().strip()
    server.signal(signal.SIGCONT)
    expect(chat.status).to_be_empty()
    expect(chat.texts).to_contain_text(f"{frozen.rpartition(' ')[0]} la la")

    server.kill()
    expect(chat.status).to_have_text("The server cannot be reached.")
    processes.parrot("--port", port, "--model", "macaw")
    expect(chat.model).to_have_value("macaw")
    expect(chat.status).to_have_text("parrot is not served now. New replies come from macaw.")
    assert chat.ask("Hello")["model"] == "macaw"
    expect(writers(chat)).to_have_text(["parrot", "macaw"])
    expect(chat.status).to_be_empty()
