"""Keys for a team, on real processes: what each sees and may use, and the key file."""

import json
import re
import signal
import subprocess
from functools import partial

import pytest

from bellpull.errors import SetupError
from bellpull.gateway.limits.keyring import Keyring
from bellpull.gateway.settings import GatewaySettings
from testing.api import Api, C, text_of
from testing.processes import BELLPULL, Processes, wait_for

KEYS = """\
# The team
ka name=ann
kb name=bob
kc name=cy tokens-per-minute=600
kd name=di tokens-per-minute=3000
ke name=ed sequences=1
"""
ENDLESS = {"prompt": [5] * 40, "max_tokens": 8000}


def keyring(tmp_path, text, **settings):
    (path := tmp_path / "keys").write_text(text)
    return Keyring(GatewaySettings(key_file=path, **settings))


@pytest.mark.parametrize(
    "line",
    [
        'YWJj== name="Ann Lee" sequences=4 tokens-per-minute=10000 admin=true',
        "\ufeff  YWJj==\tADMIN = True, Tokens_Per_Minute=10_000, sequences=4 name='Ann Lee' #\r\n",
    ],
)
def test_a_key_may_have_settings(tmp_path, line):
    assert keyring(tmp_path, line).find(b"YWJj==")[2:] == ("Ann Lee", True, 4, 10_000)


@pytest.mark.parametrize("key", ["two words", "a=b", "pad ding==", "a#b", "é"])
def test_a_line_that_was_a_key_still_is(tmp_path, key):
    client = keyring(tmp_path, f"{key}\n").find(key.encode())
    assert re.fullmatch("key-[0-9a-f]{8}", client.name)
    assert not client.sees_all


@pytest.mark.parametrize(
    "settings", ["nmae=ann", "sequences=0", "sequences=many", "admin=yes", "name=a\x1b", "name=a b"]
)
def test_a_wrong_line_is_named_by_its_number_alone(tmp_path, settings):
    with pytest.raises(SetupError, match="in line 2 of") as caught:
        keyring(tmp_path, f"fine\nhunter2 {settings}\n")
    assert "hunter2" not in str(caught.value)


@pytest.fixture(scope="module")
def gateways(tmp_path_factory):
    """Two, before one paced engine."""
    folder = tmp_path_factory.mktemp("team")
    (keys := folder / "keys").write_text(KEYS)
    with Processes(folder) as processes:
        on_nats = ("--nats", processes.nats().address)
        processes.paced(*on_nats, "--batch", 2, "--window-ms", 2, "--row-ms", 0)
        processes.bellpull("allocator", *on_nats)
        flags = (*on_nats, "--api-key-file", keys, "--admin-key", "root")
        yield [gateway.ready() for gateway in [processes.bellpull("gateway", *flags) for _ in "12"]]


def test_a_key_sees_only_its_own_requests_and_an_admin_key_all(gateways):
    ann, bob, admin = (Api(gateways[1], key) for key in ("ka", "kb", "root"))
    stream = Api(gateways[0], "kb").stream(C, **ENDLESS, n=3).wait_for_events(3)
    request = stream.events[0]["id"]
    wait_for(lambda: bob.lost_ms(stream.trace_id), "the third reply's wait for a slot")
    for path in ("/slots", "/stalls", "/pages/state"):
        seen = [request in json.dumps(api.get(path)) for api in (ann, bob, admin)]
        assert seen == [False, True, True], path
    sizes = [(s["prompt_tokens"], s["generated_tokens"], s["pages"]) for s in ann.busy_slots()]
    assert sizes == [(0, 0, 0)] * 2
    windows = [api.get("/pages/state")["engines"][0]["report"]["windows"] for api in (ann, admin)]
    assert list(map(bool, windows)) == [False, True]
    stream.leave()


def test_usage_is_by_name_over_all_gateways(gateways):
    for url in gateways:
        Api(url, "ka").ask(C, prompt=[5] * 10, max_tokens=7, n=2)
    assert Api(gateways[0], "ka").post(C, prompt=[]).status_code == 400
    expected = {"key": "ann", "requests": 3, "failed": 1, "prompt_tokens": 20}
    expected |= {"cached_tokens": 0, "generated_tokens": 28}
    wait_for(lambda: Api(gateways[1], "ka").get("/usage")["usage"] == [expected], "the usage")
    admin, bob = Api(gateways[0], "root"), Api(gateways[0], "kb")
    assert admin.metric("bellpull_key_generated_tokens_total", key="ann") == 14
    assert "ann" not in bob.http.get("/metrics").text.split('"')
    assert "ann" not in str(bob.get("/usage"))
    command = [*BELLPULL, "usage", gateways[1], "--api-key", "root"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"^ann +3 +1 +20 +0 +28 *$", table, re.MULTILINE)


def test_tokens_a_minute_are_charged_at_the_door_of_every_gateway(gateways):
    first, second = (partial(Api(url, "kc").post, C, max_tokens=1) for url in gateways)
    assert first(prompt=[5] * 601).status_code == 400
    assert first(prompt=[5] * 590).status_code == 200
    wait_for(lambda: "cy" in str(Api(gateways[1], "kc").get("/usage")), "the other gateway")
    wait_for(lambda: Api(gateways[1], "kc").get("/usage")["usage"][0]["requests"] == 2, "both")
    refused = second(prompt=[5] * 590)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 30 < int(refused.headers["retry-after"]) <= 60


def test_a_reply_that_uses_its_keys_tokens_up_pauses_and_keeps_its_text(gateways):
    asked = {"prompt": [5] * 2950, "max_tokens": 300, "seed": 1, "temperature": 1}
    api = Api(gateways[0], "kd")
    stream = api.stream(C, **asked)
    assert text_of(stream.finish()) == Api(gateways[0], "root").text(**asked)
    assert ("rate_limit", None) in api.lost_ms(stream.trace_id)


def test_a_keys_sequences_wait_at_its_limit(gateways):
    api = Api(gateways[0], "ke")
    stream = api.stream(C, **ENDLESS, n=2).wait_for_events(20)
    assert len([slot for slot in api.busy_slots() if slot["request"]]) == 1
    stream.leave()


def test_the_key_file_is_followed_and_no_stream_is_lost(processes, shallow, tmp_path):
    (keys := tmp_path / "keys").write_text("old\nkept\n")
    server = processes.bellpull("serve", "-m", shallow, "--api-key-file", keys)
    url = server.ready()

    def works(key):
        return Api(url, key).http.get("/v1/models").status_code == 200

    stream = Api(url, "old").stream(C, prompt="a", ignore_eos=True, logprobs=0)
    (tmp_path / "new").write_text("kept\nnew name=nia\nwrong sequences=none\n")
    (tmp_path / "new").replace(keys)
    wait_for(lambda: works("new"), "the new key")
    assert list(map(works, ("old", "kept", "wrong"))) == [False, True, False]
    assert "in line 3 of" in server.log
    server.signal(signal.SIGHUP)
    wait_for(lambda: server.log.count("read 2 keys") == 2, "the reload")
    stream.wait_for_events(3).leave()
    keys.unlink()
    server.says("the keys stay as they were")
    assert works("kept")
    keys.write_text("")
    wait_for(lambda: not works("kept"), "the last key to go")
    assert not works(None)
