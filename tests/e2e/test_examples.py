"""The manual's examples, run as they are written."""

import re
import shlex
import subprocess
import sys

from testing.processes import ROOT


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


def output_of(page, url):
    (program,) = blocks(page, "python")
    command = [sys.executable, "-c", program.replace("http://127.0.0.1:8080", url)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_retrieval_reranking_and_a_chat_from_one_server(processes):
    (command,) = blocks("retrieval.md", "sh")
    _, *arguments = shlex.split(command.replace("\\\n", ""))
    source, answer = output_of("retrieval.md", processes.bellpull(*arguments).ready()).split(
        "\n", 1
    )
    assert source == "Source: Backups run every night at two, and are kept for thirty days."
    assert re.search("thirty|30", answer)


def test_ollamas_client(processes):
    assert output_of("ollama.md", processes.parrot().ready()) == "Name a fruit.\n"
