"""The shim stands in for a GPU only as far as it catches what a GPU would punish."""

import subprocess

import pytest

from tests.cuda.builds import build_for_host

RIGHT = f"{sum(range(64))}\n"


@pytest.fixture(scope="module")
def outcome():
    program = build_for_host("mistakes") / "mistakes"

    def run(mistake, seed=0):
        env, streams = (
            {"SHIM_SEED": str(seed)},
            {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT},
        )
        return subprocess.run([program, mistake], env=env, text=True, **streams).stdout

    return run


def test_right_code_is_right_in_every_order(outcome):
    assert {outcome("none", seed) for seed in range(8)} == {RIGHT}


@pytest.mark.parametrize("mistake", ["no barrier", "no event", "no wait", "copy pending"])
def test_a_race_mostly_gives_a_wrong_result(outcome, mistake):
    assert sum(outcome(mistake, seed) != RIGHT for seed in range(8)) > 4


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("overrun", "illegal memory access"),
        ("freed", "illegal memory access"),
        ("misaligned", "misaligned address"),
        ("host pointer", "a kernel touched host memory"),
        ("host read", "the host touched device memory"),
        ("other device", "another device's memory"),
        ("pageable", "outside device or pinned memory"),
        ("parted", "a warp's lanes have parted"),
        ("too early", "did not wait for the previous one"),
        ("little shared", "too little shared memory"),
        ("large grid", "invalid configuration"),
    ],
)
def test_a_mistake_is_named(outcome, mistake, complaint):
    assert complaint in outcome(mistake)
