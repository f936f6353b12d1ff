import os

import pytest

from bellpull.engine.loading import machine
from bellpull.engine.loading.split import balanced_cuts
from bellpull.engine.loading.stages import share_threads, stage_cpus

GROUPS = "sys/fs/cgroup"


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/", f"{GROUPS}/cpu.max": "100000 100000"},
        {"proc/self/cgroup": "0::/", f"{GROUPS}/cpu.max": "50000 100000"},
        {
            "proc/self/cgroup": "0::/a/b",
            f"{GROUPS}/a/cpu.max": "150000 100000",
            f"{GROUPS}/a/b/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/docker/x",
            f"{GROUPS}/cpu,cpuacct/cpu.cfs_quota_us": 100000,
            f"{GROUPS}/cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ],
)
def test_a_quota_of_one_cpu_gives_one_thread(tmp_path, files):
    assert machine.default_threads(system(tmp_path, files)) == 1


def test_without_a_quota_every_allowed_cpu_gets_a_thread(tmp_path):
    root = system(tmp_path, {"proc/self/cgroup": "0::/", f"{GROUPS}/cpu.max": "max 100000"})
    assert machine.default_threads(root) == len(os.sched_getaffinity(0))


def test_a_memory_limit_counts_and_the_page_cache_does_not(tmp_path):
    files = {"memory.max": 1000, "memory.current": 900, "memory.stat": "anon 9\ninactive_file 300"}
    files = {"proc/self/cgroup": "0::/"} | {f"{GROUPS}/{k}": v for k, v in files.items()}
    assert machine.free_memory(system(tmp_path, files)) == 400


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        (1, [[]]),
        (2, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (3, [[0, 4], [1, 5], [2, 3, 6, 7]]),
        (4, [[0, 4], [1, 5], [2, 6], [3, 7]]),
        (6, [[0, 1, 4, 5]] * 3 + [[2, 3, 6, 7]] * 3),
    ],
)
def test_stages_are_pinned_to_nodes_and_whole_cores(tmp_path, stages, expected):
    files = {
        "node/node0/cpulist": "0-1,4-5",
        "node/node1/cpulist": "2-3,6-7",
        "node/node2/cpulist": "",
    }
    files |= {f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    system(tmp_path / "sys/devices/system", files)
    assert stage_cpus(stages, set(range(8)), tmp_path) == expected


def test_an_even_split_counts_the_output_head():
    assert balanced_cuts([10] * 31 + [10 + 40], [1, 1], 31) == [18]
    assert balanced_cuts([10] * 3 + [10 + 1000], [1] * 4, 3) == [1, 2, 3]


def test_threads_follow_the_cores_that_each_stage_has():
    assert share_threads(32, [8, 8, 16]) == [8, 8, 16]
    assert share_threads(16, [2, 14]) == [2, 14]
    assert share_threads(1, [1, 1]) == [1, 1]
