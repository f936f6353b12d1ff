"""Starts `bellpull` as a fork of a process that has imported it already.

Imports are most of what a server on a small model costs, and the tests start hundreds.
"""

import multiprocessing
import os
import subprocess
import sys

PRELOADED = [
    *("testing.forked", "bellpull.cli.main", "bellpull.cli.run", "bellpull.cli.loading"),
    *("bellpull.cli.gateway_settings", "bellpull.bus.nats", "bellpull.allocator.service"),
    *("bellpull.engine.service", "bellpull.gateway.http.server"),
]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(PRELOADED)


def _run(arguments, log_path, env):
    from bellpull.cli.main import main

    with log_path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["bellpull", *arguments]
    main()


class Forked:
    """With the methods of Popen that the tests use."""

    def __init__(self, arguments, log_path, env):
        self._process = FORKS.Process(target=_run, args=(arguments, log_path, env))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("bellpull", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)
