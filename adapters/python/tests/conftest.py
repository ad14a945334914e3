from pathlib import Path

import opforge
import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="without a GPU, fail the tests that need one, not skip them")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU; see --gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        (pytest.fail if item.config.getoption("--gpu") else pytest.skip)("there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def ops():
    return opforge.load(Path(__file__).with_name("ops.rs"))


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    yield
    opforge.check_faults()
