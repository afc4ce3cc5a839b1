from pathlib import Path

import pytest
from harness import SMOL, Server


def pytest_addoption(parser):
    parser.addoption("--corpus", type=Path, help="the folder of outside test data, for `-m corpus`")


@pytest.fixture(scope="session")
def corpus(request):
    return request.config.getoption("--corpus") or pytest.fail("give the data's folder with --corpus")


@pytest.fixture(scope="session")
def server():
    """SmolLM2-135M under default settings."""
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def server_f32():
    with Server("--dtype=f32") as running:
        yield running


@pytest.fixture(scope="session")
def smol_folder(server):
    """The checkpoint, which Weft has put where the Python library finds it."""
    from huggingface_hub import try_to_load_from_cache

    return Path(try_to_load_from_cache(SMOL, "model.safetensors")).parent
