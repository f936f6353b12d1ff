"""A pool of real worker processes, whose program does what each request tells it to."""

import os
import signal

import pytest

from bellpull.gateway.worker import WorkerPool
from bellpull.workers import parent

PROGRAM = """
import os, time
from bellpull.workers import child
for request in child.requests():
    if request == b"die":
        os._exit(1)
    if request == b"hang":
        time.sleep(999)
    end = time.process_time() + 2 * (request == b"work")
    while time.process_time() < end:
        pass
    child.answer(b"%d" % os.getpid() if request == b"pid" else request)
"""


@pytest.fixture
def pool(tmp_path, monkeypatch):
    (tmp_path / "obedient.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(parent, "HANG_TICKS", 4)
    return WorkerPool("obedient", "to be obeyed")


def test_a_message_may_be_larger_than_the_sockets_buffer(pool):
    message = os.urandom(3 << 20)
    assert pool.ask(message) == message


def test_a_worker_is_spared_by_ctrl_c_and_kept_while_it_works(pool):
    pid = pool.ask(b"pid")
    assert os.getpgid(int(pid)) != os.getpgid(0)
    assert (pool.ask(b"work"), pool.ask(b"pid")) == (b"work", pid)


def test_a_frozen_worker_is_replaced_and_its_request_is_answered(pool, caplog):
    os.kill(int(pool.ask(b"pid")), signal.SIGSTOP)
    assert pool.ask(b"hello") == b"hello"
    assert "obedient is hung" in caplog.text


@pytest.mark.parametrize("fatal", [b"die", b"hang"])
def test_a_fatal_request_fails_and_the_next_one_works(pool, fatal):
    assert (pool.ask(fatal), pool.ask(b"hello")) == (None, b"hello")
