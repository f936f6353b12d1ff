import functools

import pytest

from tests.support.families import write_family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A family's tiny folder, by name."""
    return functools.cache(lambda name: write_family(tmp_path_factory.mktemp(name), name))
