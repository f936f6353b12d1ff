import re

from playwright.sync_api import expect

from testing.api import Api, C, H, user
from testing.browser import ChatPage

ENDLESS = {"prompt": [5] * 40, "max_tokens": 8000}


def tile(page, label):
    return page.locator(".tile", has_text=label).locator("b")


def test_one_stream_through_two_stages_shows_bubbles_slots_and_stalls(page, processes):
    on_nats = ("--nats", processes.nats().address)
    engine = processes.paced(*on_nats, "--stages", 2, "--batch", 4, "--window-ms", 20)
    processes.bellpull("allocator", *on_nats)
    gateway = processes.bellpull("gateway", *on_nats, "--jaeger-url", ":16686")
    page.goto(f"{gateway.url}/monitor")
    api = Api(gateway.ready())
    expect(page.locator(".engine header")).to_contain_text("2 stages · 2 groups")
    expect(page.locator(".slot")).to_have_text(["idle"] * 4)

    api.ask(C, **ENDLESS | {"max_tokens": 1})
    stream = api.stream(C, **ENDLESS)
    expect(page.locator(".slot.decode")).to_have_count(1)
    # Only one stage at a time has its window, so they idle for half the time or more.
    expect(page.locator(".share")).to_have_text([re.compile(r"^[4-9]\d% bubble")] * 2)
    expect(page.locator("path.bubble").first).to_be_visible()
    expect(tile(page, "Generated")).to_have_text(re.compile(r"^[1-9]"))
    expect(tile(page, "Busy slots")).to_have_text("1")
    expect(tile(page, "Prefix cache hits")).to_have_text(re.compile(r"^[1-9]\d%"))
    expect(page.locator(".pool")).to_contain_text(re.compile(r"[1-9][\d,]* used"))
    last_lane = page.locator(".lanes svg").last
    last_lane.hover(position={"x": last_lane.bounding_box()["width"] - 8, "y": 15})
    expect(page.locator(".note")).to_contain_text("1 decode row")

    api.ask(C, prompt=[7] * 600, max_tokens=1)
    row = page.get_by_role("row").filter(has_text="another_prompt").filter(has_text=stream.trace_id)
    link = f"http://127.0.0.1:16686/trace/{stream.trace_id}"
    expect(row.first.get_by_role("link", name=stream.trace_id)).to_have_attribute("href", link)
    stream.leave()
    engine.kill()
    expect(page.get_by_text("No engine is running.")).to_be_visible()
    gateway.kill()
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")


def test_a_bubble_is_idle_time_while_there_is_work(page, parrot):
    def window(decode_rows, *times):
        passages = [[-began, -began, -finished] for began, finished in times]
        return [0, 0, decode_rows, 1 - decode_rows, passages]

    windows = [
        window(0, (0, 10), (10, 20)),
        window(1, (22, 32), (32, 42)),  # its sequence waited from 20 on
        window(0, (100, 110), (110, 120)),  # a new request: there was no work since 42
        window(0, (110, 120), (120, 130)),  # what stage 0 did after this is not known yet
    ]
    page.goto(f"{parrot}/monitor")
    script = """async (windows) => {
      const { bubblesOf } = await import("./web/monitor/bubbles.js");
      return [0, 1].map((stage) => bubblesOf(windows, stage, 5));
    }"""
    assert page.evaluate(script, windows) == [
        {"bubbles": [[10, 22], [32, 42]], "workMs": 37 + 20},
        {"bubbles": [[20, 32], [100, 110]], "workMs": 32 + 30},
    ]


def test_a_real_mixture_of_experts_has_hit_rates_on_both_pages(page, processes, tiny_moe):
    url = processes.stack("memory", ("-m", tiny_moe, "-t", 1, "--moe-cache-mib", 1))
    chat = ChatPage(page).open(url)
    chat.set(max_tokens=8)
    with page.expect_response("**/chat/completions") as response:
        chat.ask("Hello", replies=2)
    expect(chat.replies).to_contain_text(re.compile(r"expert hits \d+%"))
    # Without Jaeger, the link leads to what the gateway knows of the trace.
    with page.expect_popup() as monitor:
        chat.replies.get_by_role("link", name="trace").click()
    expect(monitor.value.get_by_role("article", name="Request")).to_contain_text(
        response.value.headers["x-trace-id"]
    )
    api = Api(url)
    hits, misses = (api.metric(f"bellpull_moe_cache_{name}_total") for name in ("hits", "misses"))
    rate = int(100 * hits / (hits + misses) + 0.5)
    expect(tile(monitor.value, "Expert cache hits")).to_have_text(f"{rate}%")


def test_a_key_is_shown_only_that_another_keys_slot_is_busy(page, processes):
    url = processes.parrot("--api-key", "a,b").ready()
    stream = Api(url, "a").stream(H, messages=user("la...")).wait_for_events(3)
    page.set_extra_http_headers({"x-api-key": "b"})
    page.goto(f"{url}/monitor")
    expect(page.locator(".slot.decode")).to_have_text("decode")
    expect(page.locator(".slot.decode")).to_have_attribute("title", re.compile("another key"))
    expect(page.get_by_text("needs an admin key")).to_be_visible()
    expect(page.locator(".timeline")).to_be_hidden()
    stream.leave()


def test_a_remote_stage_has_its_name_its_links_and_its_loss(page, processes, shallow):
    broker = processes.nats()
    link = processes.slow_link(broker, "--delay-ms", 30)
    named = {"OTEL_SERVICE_NAME": "<b>attic</b>"}
    stage = processes.bellpull("stage", "--nats", link.url, "-m", shallow, env=named)
    flags = ("--nats", broker.address, "-m", shallow, "--device", "cpu,remote", "--draft-max", 0)
    url = processes.bellpull("serve", *flags).ready()
    stage_id = stage.says(r"(stage-\w+) offers")[1]
    page.goto(f"{url}/monitor")
    Api(url).ask(C, prompt="Once", max_tokens=15, ignore_eos=True)
    expect(page.locator(".lanes small")).to_have_text(["<b>attic</b>", stage_id])
    expect(page.locator(".lanes .link")).to_have_text(["Link", "Link back"])
    expect(page.locator(".lanes .transit")).to_have_text([re.compile(r"^[\d.]+ ms")] * 2)
    expect(page.get_by_role("table", name="Newest stalls")).to_contain_text(
        re.compile(rf"stage 0 \(engine-\w+\) to stage 1 \({stage_id}\)")
    )
    stage.kill()
    expect(page.locator(".engine header")).to_contain_text("waits for a stage to take layers")
