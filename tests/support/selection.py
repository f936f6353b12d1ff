"""A pytest plugin: leaves out the slow tests unless they are asked for, and counts them."""

import pytest

LEFT_OUT = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")
    parser.addoption("--peers", metavar="FOLDER", help="and those that need llama.cpp's tools")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if "peers" in item.fixturenames:
            return config.getoption("--peers")
        return config.getoption("--full") or not item.get_closest_marker("full")

    wanted = [item for item in items if is_wanted(item)]
    config.stash[LEFT_OUT] = len(items) - len(wanted)
    items[:] = wanted
    # Under xdist only the workers collect, and each collects everything.
    getattr(config, "workeroutput", {})["left_out"] = config.stash[LEFT_OUT]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node, error):
    if not error:
        node.config.stash[LEFT_OUT] = node.workeroutput.get("left_out", 0)


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter, config):
    """The summary line gives the length of each list in `stats`, under the list's name."""
    yield  # other plugins expect reports in those lists
    if count := config.stash.get(LEFT_OUT, 0):
        flag = "--full PEERS" if config.getoption("--full") else "--full"
        terminalreporter._add_stats(f"left out without {flag}", [None] * count)
