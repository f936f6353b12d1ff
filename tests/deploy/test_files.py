"""The Dockerfile and the compose file, as far as they can be checked without Docker."""

import re
import subprocess
import sys

import nanobind
import pytest
import typer.main

from bellpull.cli.main import app
from bellpull.cli.options import listed
from testing.api import Api, C
from testing.compose import image_environment, read_config
from testing.processes import BELLPULL, ROOT, tool

DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    return read_config()["services"]


def test_the_dockerfile_passes_hadolint():
    result = subprocess.run([tool("hadolint"), ROOT / "Dockerfile"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_images_are_pinned_and_only_the_api_and_dashboards_are_published(services):
    ports = {(name, p["host_ip"]) for name, s in services.items() for p in s.get("ports", [])}
    assert ports == {(name, "127.0.0.1") for name in ("proxy", "jaeger", "grafana")}
    pulled = {s["image"] for s in services.values() if s.get("pull_policy") != "never"}
    # The proxy faces the network, so it follows the security fixes of the series that is tested.
    assert {i for i in pulled if not re.search(r":v?\d+\.\d+\.\d+", i)} == {"haproxy:2.6-alpine"}
    assert [name for name, s in services.items() if "healthcheck" not in s] == ["prepare"]


def test_one_image_is_built_once_for_every_role(services):
    roles = ("prepare", "gateway", "allocator", "engine")
    assert len({services[name]["image"] for name in roles}) == 1
    assert {name for name, s in services.items() if "build" in s} == {"prepare", "engine-gpu"}
    assert services["engine-gpu"]["image"] != services["engine"]["image"]


@pytest.mark.parametrize(
    ("variables", "takes_any_name", "scrapes_with"),
    [
        ({}, False, "none"),
        ({"BELLPULL_BIND": "0.0.0.0", "BELLPULL_API_KEY": "k"}, True, "k"),
        ({"BELLPULL_ADMIN_KEY": "root", "BELLPULL_API_KEY": "k"}, False, "root"),
    ],
)
def test_host_names_follow_the_port_and_prometheus_prefers_the_admin_key(
    variables, takes_any_name, scrapes_with
):
    services = read_config(**variables)["services"]
    names = listed([services["gateway"]["environment"]["BELLPULL_ALLOW_HOST"]])
    assert ("*" in names, "proxy" in names) == (takes_any_name, True)
    assert services["prometheus"]["environment"]["KEYS"] == scrapes_with


def test_only_the_gpus_build_names_the_cuda_toolkit(services):
    assert "nvidia/" not in re.sub(r"(?m)^#.*", "", DOCKERFILE)
    version = re.search(r"cuda:(\d+\.\d+)", services["engine-gpu"]["build"]["args"]["TOOLKIT"])[1]
    assert f"COPY --from=toolkit /usr/local/cuda-{version} " in DOCKERFILE


def test_nothing_of_the_host_is_mounted_but_for_the_one_container_that_is_root(services):
    mounts = [(name, v) for name, s in services.items() for v in s.get("volumes", [])]
    from_host = [(name, v["source"], v["read_only"]) for name, v in mounts if v["type"] == "bind"]
    assert from_host == [("prepare", str(ROOT / "deploy"), True)]
    assert [name for name, s in services.items() if "user" in s] == ["prepare"]
    assert services["prepare"]["network_mode"] == "none"


def test_a_private_checkout_gives_files_that_every_container_can_read(tmp_path):
    deploy, secrets, config = (tmp_path / name for name in ("deploy", "secrets", "config"))
    subprocess.run(["cp", "-r", "--no-preserve=mode", ROOT / "deploy", deploy], umask=0o077)
    command = [sys.executable, deploy / "prepare.py", secrets, config]
    logins = set()
    for _ in range(2):
        subprocess.run(command, umask=0o077, check=True)
        logins.add((secrets / "login").read_text())
    assert len(logins) == 1
    written = [*secrets.rglob("*"), *config.rglob("*")]
    assert {path.stat().st_mode & 0o777 for path in written} == {0o644, 0o755}
    named = re.findall(r"/etc/bellpull/([\w./]+)", (ROOT / "docker-compose.yml").read_text())
    assert len(named) == 4
    assert all(config / name in written for name in named)


@pytest.mark.parametrize("service", ["gateway", "allocator", "engine", "stage"])
def test_every_setting_reaches_its_service_unless_the_fleet_decides_it(services, service):
    variables = {option.envvar for option in typer.main.get_command(app).commands[service].params}
    left_out = {name[9:] for name in variables - services[service]["environment"].keys()}
    files = {"CONFIG", "API_KEY_FILE", "CHAT_TEMPLATE_FILE", "NATS_CA", "NATS_CERT", "NATS_KEY"}
    assert left_out <= files | {"HOST", "PORT", "DRAIN_DELAY", "TRIM_STAGE_WEIGHTS"}


def test_the_images_own_command_listens_beyond_loopback_and_has_a_model(processes, tiny):
    env = image_environment()
    assert (env["BELLPULL_HOST"], DOCKERFILE.splitlines()[-1]) == ("0.0.0.0", 'CMD ["serve"]')
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(processes.folder), "BELLPULL_PORT": "0"}
    env |= offline | {"BELLPULL_HOST": "127.0.0.2"}
    alone = processes.start(*BELLPULL, "serve", env=env)
    with_model = processes.start(*BELLPULL, "serve", env=env | {"BELLPULL_MODEL": str(tiny)})
    assert alone.says("error: HuggingFaceTB/SmolLM2-360M-Instruct is not a file")
    assert Api(with_model.ready()).ask(C, prompt="a", max_tokens=1)["model"] == tiny.name


def test_cmake_finds_its_sources_in_what_the_dockerfile_copies(tmp_path):
    names = " ".join(re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.M)).split()
    assert all(f"!{name}\n" in (ROOT / ".dockerignore").read_text() for name in names)
    subprocess.run(["cp", "-r", *names, tmp_path], cwd=ROOT, check=True)
    configure = [tool("cmake"), "-S", tmp_path, "-B", tmp_path / "build", "-G", "Ninja"]
    defines = [f"-Dnanobind_DIR={nanobind.cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"]
    assert subprocess.run([*configure, *defines, "-DBELLPULL_CUDA=OFF"]).returncode == 0
