"""The monitor from a complaint to its cause, and in an outage."""

import re
import signal

import pytest
from playwright.sync_api import expect

from testing.api import Api, C, H, user
from testing.browser import PHONE_WIDTH
from testing.fleet import PacedFleet

ENDLESS = {"prompt": "w1", "max_tokens": 8000}
UNKNOWN = "0c5f1e9a7b3d48c2a6e4d0917f82b3c5"


def rows(page, table):
    return page.get_by_role("table", name=table, exact=True).locator("tbody tr")


def service(page, name):
    return rows(page, "Services").filter(has=page.locator("code", has_text=re.compile(f"^{name}")))


def look_up(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")
    return page.get_by_role("region", name="What was found")


def stall(api, tokens=300):
    """A stream that another request's prompt holds up."""
    stream = api.stream(C, **ENDLESS).wait_for_events(3)
    api.ask(C, prompt=[len(api.get("/stalls")["stalls"]) + 2] * tokens, max_tokens=1)
    stream.wait_for_events(3).leave()
    return stream


@pytest.mark.firefox
def test_an_id_leads_to_its_request_by_keyboard_at_phone_width(new_context, processes):
    api = Api(processes.paced().ready())
    stream, page = stall(api), new_context(**PHONE_WIDTH).new_page()
    page.goto(f"{api.url}/monitor")
    expect(page.get_by_role("status")).to_have_text("Live")
    for _ in range(3):
        page.keyboard.press("Tab")
    page.keyboard.type(f' "id": "{stream.request_id}",\n')
    request = page.get_by_role("article", name="Request")
    for said in (stream.trace_id, "paced", "499 after", "Queue", "Prompt", "Decoding"):
        expect(request).to_contain_text(said)
    expect(rows(page, "Attempts")).to_have_text(re.compile(r"^1engine-\w{8}0.*cancelled$"))
    lost = rows(page, "Lost time").filter(has_text="another_prompt")
    expect(lost).to_contain_text("A smaller --window-tokens")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert request.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    page.reload()
    expect(request).to_contain_text(stream.request_id)


def test_no_stall_not_known_and_no_id_are_three_answers(page, parrot):
    reply = Api(parrot).post(H, messages=user("Hi"), max_tokens=0)
    page.goto(f"{parrot}/monitor")
    found = look_up(page, reply.headers["x-trace-id"])
    expect(found).to_contain_text("It had no stall.")
    link = f"http://jaeger.test/trace/{reply.headers['x-trace-id']}"
    expect(found.get_by_role("link")).to_have_attribute("href", link)
    expect(look_up(page, UNKNOWN)).to_contain_text(f"{UNKNOWN} is not known. The log has the")
    expect(found).not_to_contain_text("no stall")
    expect(look_up(page, "<b>100% & more</b>")).to_contain_text("'<b>100% & more</b>' has no id")
    expect(look_up(page, "")).to_be_empty()


def test_stalls_are_filtered_and_summed_and_stay_still_under_the_pointer(page, processes):
    api = Api(processes.paced("--batch", 2).ready())
    first = stall(api)
    api.ask(C, prompt="w1", max_tokens=30, n=3)
    page.goto(f"{api.url}/monitor")
    expect(rows(page, "Lost time by cause").filter(has_text="no_free_slot")).to_contain_text(
        "--batch"
    )
    page.get_by_role("combobox", name="Cause").select_option("another_prompt")
    listed = rows(page, "Newest stalls")
    expect(listed.filter(has_text="no_free_slot")).to_have_count(0)
    row = listed.filter(has_text=first.request_id).last
    expect(row).to_contain_text(re.compile(r"20\d\d.*engine-\w{8}"))
    row.hover()
    place, second = row.bounding_box(), stall(api)
    newer = page.get_by_role("button", name="Show what is new")
    expect(newer).to_be_visible()
    assert (row.bounding_box(), listed.filter(has_text=second.request_id).count()) == (place, 0)
    newer.click()
    page.get_by_role("link", name=second.request_id).first.click()
    expect(page.get_by_role("article", name="Request")).to_contain_text(second.trace_id)


@pytest.mark.firefox
def test_each_outage_is_named_and_stale_figures_look_stale(page, processes):
    fleet = PacedFleet(processes, slots=1)
    streams = [api.stream(C, **ENDLESS, n=2) for api in fleet.apis]
    page.goto(f"{fleet.apis[1].url}/monitor")
    alert, busy = page.get_by_role("alert"), page.locator(".tile", has_text="Busy slots")
    expect(rows(page, "Services").locator(".light")).to_have_text(["up"] * 5)
    expect(busy).to_contain_text("1 of 1, 3 queued")

    fleet.engine.signal(signal.SIGSTOP)
    expect(alert).to_contain_text(re.compile(r"engine-\w+ is frozen"))
    expect(service(page, "engine").locator(".light")).to_have_text("frozen")
    expect(page.locator(".engine.stale header")).to_contain_text("not answering; figures of")
    expect(busy).to_contain_text("– 4 queued")
    ongoing = rows(page, "Newest stalls").filter(has_text="ongoing")
    expect(ongoing.filter(has_text="engine_frozen")).to_have_count(2)
    fleet.engine.signal(signal.SIGCONT)
    expect(service(page, "engine")).to_contain_text("It was frozen for")

    fleet.allocator.kill()
    expect(alert).to_contain_text(re.compile(r"allocator-\w+ is down"))
    expect(ongoing.filter(has_text="allocator_down")).to_have_count(2)
    fleet.add_allocator()
    expect(alert).to_be_hidden()

    fleet.broker.kill()
    expect(alert).to_have_text(re.compile(r"^NATS cannot be reached[^.]*\.$"))
    expect(service(page, "engine").locator(".light")).to_have_text("unknown")
    expect(page.get_by_text("Not known: other gateways' latest requests")).to_be_visible()

    fleet.gateways[1].signal(signal.SIGSTOP)
    expect(page.get_by_role("status")).to_contain_text("Offline; figures of")
    expect(alert).to_contain_text("The gateway does not answer")
    expect(page.locator("#totals")).to_have_css("opacity", "0.45")
    fleet.gateways[1].signal(signal.SIGCONT)
    expect(page.get_by_role("status")).to_have_text("Live")
    for gateway, stream in zip(fleet.gateways, streams, strict=True):
        gateway.kill()
        stream.end()


def test_spare_replies_are_counted_apart_and_never_as_queued(page, processes):
    on_nats = ("--nats", processes.nats().address)
    processes.paced(*on_nats, "--batch", 2)
    processes.bellpull("allocator", *on_nats)
    api = Api(processes.bellpull("gateway", *on_nats, "--spare-replies", 4).ready())
    stream = api.stream(C, **ENDLESS, temperature=1)
    page.goto(f"{api.url}/monitor")
    expect(page.locator(".tile", has_text="Busy slots").locator("p")).to_have_text(
        "2 of 2, 1 spare"
    )
    stream.leave()
