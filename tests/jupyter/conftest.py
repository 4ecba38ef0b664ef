import pytest

from tests.jupyter.client import Kernel


@pytest.fixture(scope="module")
def stack():
    """A module that is to run on several Jupyter stacks overrides this."""
    return "current"


@pytest.fixture(scope="module")
def started(stack, tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"), stack)
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(started):
    started.reset()
    return started
