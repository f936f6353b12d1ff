"""The `bellpull` command, as an operator meets it."""

import itertools
import json
import os
import platform
import re
import shlex
import shutil
import signal
import socket
import subprocess

import httpx
import pytest
import typer.main

from bellpull.cli.main import app
from testing.api import Api, C, H, pears, user
from testing.processes import BELLPULL, free_port, is_healthy, tool, wait_for


def test_the_printed_curl_line_works_on_a_hub_model(processes, smol):
    server = processes.bellpull("serve", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", "-c", 64)
    curl = shlex.split(server.says(r"  (curl .*)\n")[1])
    reply = json.loads(subprocess.run(curl, capture_output=True, check=True).stdout)
    assert "blue" in reply["choices"][0]["message"]["content"]
    assert server.url.startswith("http://127.0.0.1:")
    assert re.search(r"slot 0, group 0 \(engine: .*; slot: .*\)", server.log)
    assert "sky" not in server.log.partition(curl[-1])[2]
    server.signal(signal.SIGINT)
    assert server.popen.wait(30) == 0


def test_every_flag_has_its_variable():
    for option in typer.main.get_command(app).commands["serve"].params:
        name = option.opts[0]
        assert option.envvar == "BELLPULL_" + name[2:].upper().replace("-", "_")


def test_variables_configure_it_and_flags_win(processes, tiny):
    env = {
        "MODEL": str(tiny),
        "ALIAS": "é b",
        "BATCH": "3",
        "CTX_SIZE": "100",
        "KERNELS": "Portable",
    }
    env = {f"BELLPULL_{name}": value for name, value in env.items()}
    server = processes.bellpull("serve", "-np", 2, "--trim-stage-weights", env=env)
    api = Api(server.ready())
    assert [(m["id"], m["max_model_len"]) for m in api.get("/v1/models")["data"]] == [("é b", 100)]
    assert len(api.get("/slots")) == 2
    assert "portable" in api.ask(C, prompt="a", max_tokens=1, model="é b")["system_fingerprint"]
    assert "a stage holds only its own layers" in server.log


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "-m", "absent.gguf", "--port", "0"], "absent.gguf does not exist"),
        (["gateway"], "needs --nats"),
        (["allocator", "--nats", "http://user:secret@127.0.0.1"], "nats://host:4222"),
        (["gateway", "--nats", "127.0.0.1:1", "--api-key", ""], "--api-key is empty"),
        (["gateway", "--nats", "127.0.0.1:1", "--port", "{taken}"], "another --port"),
        (["gateway", "--nats", "127.0.0.1:1", "--port", "0", "--api-key", "'secret,b'"], "quotes"),
        (["gateway", "--nats", "127.0.0.1:1", "--host", "/run/a.sock"], "no Unix socket"),
        (["stalls", "127.0.0.1:{free}"], "cannot read"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = [a.format(taken=taken.getsockname()[1], free=free_port()) for a in arguments]
        result = subprocess.run([*BELLPULL, *words], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert re.fullmatch(rf"error: .*{re.escape(cause)}.*\n", result.stderr)
    assert "secret" not in result.stderr


@pytest.mark.parametrize("name", ["BELLPULL_API_KEY", "BELLPULL_ALLOW_ORIGIN"])
def test_quotes_that_an_env_file_left_are_named(name):
    env = {**os.environ, name: '"secret"'}
    result = subprocess.run([*BELLPULL, "gateway"], capture_output=True, text=True, env=env)
    assert (result.returncode, "secret" in result.stderr) == (1, False)
    assert result.stderr.startswith(f"error: {name} has quotes around its value")


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["gateway", "allocator", "engine"])), ids="-".join
)
def test_services_start_in_any_order(processes, tiny, order):
    broker, port = processes.nats(), free_port()
    url = f"http://127.0.0.1:{port}"
    for service in order:
        assert not is_healthy(url)
        env = {"BELLPULL_MODEL": str(tiny), "BELLPULL_PORT": str(port)}
        processes.bellpull(service, "--nats", broker.address, env=env).says("connected to NATS")
    wait_for(lambda: is_healthy(url), "health")
    assert Api(url).ask(C, prompt="a", max_tokens=2)["usage"]["prompt_tokens"] == 1


def test_serve_on_nats_waits_for_its_broker(processes, tiny):
    broker = processes.nats()
    broker.kill()
    server = processes.bellpull("serve", "-m", tiny, "--nats", broker.address)
    server.says("still trying")
    api = Api(server.url)
    assert api.http.get("/health").status_code == api.post(C, prompt="a").status_code == 503
    broker.start()
    server.ready()
    assert api.get("/health") == {"status": "ok"}


def test_a_broker_with_a_small_payload_limit(processes, shallow):
    api = Api(processes.stack("nats", ("-m", shallow), nats_config="max_payload: 4096"))
    reply = api.ask(C, prompt=pears(3000), max_tokens=2, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 3002
    assert api.metric("bellpull_recoveries_total") == 0


def test_an_affinity_of_one_cpu_gives_one_thread(processes, tiny):
    cpu = min(os.sched_getaffinity(0))
    server = processes.start("taskset", "-c", cpu, *BELLPULL, "serve", "-m", tiny, "--port", 0)
    assert server.says(r"threads: (\d+)")[1] == "1"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates older x86 processors")
@pytest.mark.parametrize(
    ("cpu", "kernels"),
    [("Nehalem", "portable"), pytest.param("Haswell", "avx2", marks=pytest.mark.full)],
)
def test_an_old_processor_gets_kernels_that_it_can_run(processes, tiny, cpu, kernels):
    arguments = ("serve", "-m", tiny, "--quantize", "q4_0", "--port", 0)
    env = {"OPENBLAS_CORETYPE": cpu}  # the host may have set its own, which NumPy would obey
    server = processes.start(tool("qemu-x86_64"), "-cpu", cpu, *BELLPULL, *arguments, env=env)
    reply = Api(server.ready()).ask(
        C, prompt="a" * 40, max_tokens=3, temperature=1, ignore_eos=True
    )
    assert f"-{kernels}-" in reply["system_fingerprint"]


def test_keys_guard_every_route_but_health_and_keep_caches_apart(bus, processes, tiny):
    url = processes.stack(bus, ("-m", tiny), ("--api-key", "one, two", "--api-key", "three"))
    assert is_healthy(url)
    for key in (None, "on", "one, two"):
        api = Api(url, key)
        refusals = [api.http.get(path) for path in ("/v1/models", "/metrics", "/slots", "/stalls")]
        assert {r.status_code for r in [*refusals, api.post(C, prompt="a")]} == {401}
    assert httpx.get(f"{url}/slots", headers={"x-api-key": "three"}).status_code == 200
    replies = [Api(url, key).ask(C, prompt="x" * 40, max_tokens=1) for key in ("one", "one", "two")]
    assert [reply["timings"]["cache_n"] for reply in replies] == [0, 32, 0]


@pytest.mark.parametrize("flags", [(), ("--allow-origin", "https://app.example/")])
def test_a_browser_is_let_in_only_from_an_allowed_origin(processes, tiny, flags):
    url = processes.stack("memory", ("-m", tiny), ("--api-key", "k", *flags))

    def preflight(origin):
        asked = {"method": "POST", "headers": "authorization,content-type,x-stainless-os"}
        headers = {"origin": origin} | {f"access-control-request-{k}": v for k, v in asked.items()}
        response = httpx.options(url + H, headers=headers)
        return response.is_success and response.headers["access-control-allow-origin"] == origin

    assert preflight("https://app.example") == bool(flags)
    assert not preflight("https://other.example")


def test_a_bos_comes_once_in_a_chat_and_never_before_token_ids(processes, tiny, tmp_path):
    from tokenizers import Tokenizer, processors

    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    api = Api(processes.stack("memory", ("-m", folder)))
    asked = [(H, {"messages": user("x")}), (C, {"prompt": "x"}), (C, {"prompt": [5]})]
    lengths = [
        api.ask(path, max_tokens=1, **body)["usage"]["prompt_tokens"] for path, body in asked
    ]
    chat = tokenizer.encode("<s>user\nx</s><s>assistant", add_special_tokens=False)
    assert lengths == [len(chat.ids), 2, 1]
