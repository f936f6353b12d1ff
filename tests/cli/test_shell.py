"""The version, completion in a real shell, and flags as people type them."""

import subprocess
import tomllib

import pytest

from bellpull.cli.gateway_settings import settings_from
from bellpull.cli.options import GatewayFlags
from testing.processes import ROOT, tool


def test_the_version_is_the_projects_and_the_changelog_begins_with_it():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    shown = subprocess.check_output([tool("bellpull"), "--version"], text=True)
    assert shown == f"bellpull {version}\n"
    newest = (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1]
    assert newest.startswith(version.partition(".dev")[0])


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("s", ["serve", "stage", "stalls"]),
        (
            "serve --cach",
            [
                *("--cache-type", "--cache-dir", "--cache-dir-mib"),
                *("--cache-bucket", "--cache-bucket-mib"),
            ],
        ),
        ("engine --config absent.toml --cache-type q", ["q8_0"]),
    ],
)
def test_bash_completes_commands_flags_and_values(tmp_path, typed, offered):
    script = f"""
        bellpull --install-completion > /dev/null
        source ~/.bashrc
        COMP_WORDS=(bellpull {typed}) COMP_CWORD={len(typed.split())}
        $(complete -p bellpull | grep -oP '(?<=-F )\\S+') bellpull
        echo "${{COMPREPLY[@]}}"
    """
    env = {"HOME": str(tmp_path), "PATH": f"{tool('bellpull').removesuffix('bellpull')}:/usr/bin"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True).split() == offered


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (" jaeger:16686/", "http://jaeger:16686"),
        ("HTTPS://jaeger.test/ui", "HTTPS://jaeger.test/ui"),
        ("/jaeger/", "/jaeger"),
        (":16686", ":16686"),
        ("", None),
    ],
)
def test_jaegers_address_as_people_type_it(given, meant):
    assert settings_from(GatewayFlags(jaeger_url=given), is_alone=True).jaeger_url == meant
