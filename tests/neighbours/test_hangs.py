"""A real thread of a real engine is stopped, while its event loop goes on."""

import signal
from pathlib import Path

from testing.api import Api, C, text_of
from testing.faults import stopped_thread
from testing.processes import is_healthy, wait_for

STORY = {"prompt": "Once", "ignore_eos": True, "max_tokens": 600, "seed": 1, "temperature": 1}


def test_a_hung_stage_fails_health_and_its_stream_moves_on(processes, shallow, tmp_path):
    on_nats, health = ("--nats", processes.nats().address), tmp_path / "health"
    engine = ("engine", *on_nats, "-m", shallow, "--layer-split", 2)
    hung = processes.bellpull(*engine, "--health-file", health)
    processes.bellpull("allocator", *on_nats)
    api = Api(processes.bellpull("gateway", *on_nats).ready())
    expected = api.text(**STORY)
    stream = api.stream(C, **STORY).wait_for_events(2)
    with stopped_thread(hung, "stage-1"):
        wait_for(lambda: not is_healthy(api.url), "the hang to be noticed")
        assert "is hung" in api.http.get("/health").text
        health.unlink()
        processes.bellpull(*engine)
        assert text_of(stream.finish()) == expected
        assert is_healthy(api.url)
        assert not health.exists()
        hung.signal(signal.SIGTERM)
        status = Path(f"/proc/{hung.popen.pid}/status")
        wait_for(lambda: "zombie" in status.read_text(), "it to end without waiting for the stage")
    assert hung.popen.wait(60) == 0
