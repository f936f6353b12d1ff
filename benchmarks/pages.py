"""How smooth the chat page stays with eight long streams: python -m benchmarks.pages

The model repeats a Markdown text at 200 characters a second in each reply. The browser, the
gateway and its Markdown worker share the machine.
"""

import argparse
import statistics
from typing import Any

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.harness import row, started
from testing.browser import ChatPage, chromium
from testing.processes import tool

SECTION = (
    "## Part of reply {n}\n\n"
    + "A sentence with **bold** words, some `code` and a few plain words to follow them. " * 4
    + "\n\n"
    + "- an item of a list, with *emphasis*\n" * 5
    + "\n```python\n"
    + "def twice(x: int) -> int:\n    return 2 * x  # a comment\n" * 6
    + "```\n\n| a | b |\n|---|---|\n"
    + "| one | two |\n" * 4
    + "\n"
)
LONG_CODE = "```python\n" + "def twice(x: int) -> int:\n    return 2 * x  # a comment\n" * 1000
WATCH = """() => {
  window.frameMs = [];
  window.longMs = [];
  new PerformanceObserver((list) => longMs.push(...list.getEntries().map((task) => task.duration)))
    .observe({ type: "longtask" });
  let last;
  requestAnimationFrame(function frame(now) {
    if (last) frameMs.push(now - last);
    last = now;
    requestAnimationFrame(frame);
  });
}"""


def measure(browser: Any, server: Any, name: str, text: str, side_by_side: bool) -> None:
    def worker_s() -> float:
        return float(
            sum(sum(c.cpu_times()[:2]) for c in psutil.Process(server.popen.pid).children())
        )

    page = browser.new_page(viewport={"width": 1600, "height": 1000})
    chat, before_s = ChatPage(page).open(server.ready()), worker_s()
    chat.send(text, replies=8)
    if side_by_side:
        chat.button("Side by side").click()
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.evaluate(WATCH)
    # Playwright's own waiting searches the whole page again and again, which would be measured.
    page.wait_for_function("() => document.getElementById('stop').hidden", polling=500, timeout=0)
    frames, long_tasks = page.evaluate("() => [frameMs, longMs]")
    spent = {m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]}
    page.close()
    times = (statistics.median(frames), statistics.quantiles(frames, n=100)[-1], max(frames))
    shares = (
        f"{s * 1e3 / sum(frames):.0%}" for s in (spent["TaskDuration"], worker_s() - before_s)
    )
    view = "side by side" if side_by_side else "one shown"
    row(name, view, *(f"{ms:.0f}" for ms in times), len(long_tasks), *shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--characters", type=int, default=8000, help="of each reply, to 29,000")
    args = parser.parse_args()
    frames = ("Median frame, ms", "99th percentile", "Longest")
    row("Text", "View", *frames, "Tasks over 50 ms", "Page's core", "Worker's core")
    with started() as processes, sync_playwright() as playwright:
        browser = chromium(playwright, tool("chromium"))
        server = processes.parrot("--byte-ms", 5)
        for name, text in (("Mixed Markdown", SECTION * 50), ("One code block", LONG_CODE)):
            for side_by_side in (False, True):
                measure(browser, server, name, text[: args.characters], side_by_side)


if __name__ == "__main__":
    main()
