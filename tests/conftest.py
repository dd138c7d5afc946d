import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Kept between runs, since building the kernels takes a while. Its keys cover the code.
CACHE_DIR = Path(__file__).parents[1] / ".test_cache"
os.environ["WARMSERVE_CACHE_DIR"] = str(CACHE_DIR)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def cache_dir():
    return CACHE_DIR


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    return tiny.vision(tmp_path_factory.mktemp("models") / "vit")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny.decoder(tmp_path_factory.mktemp("models") / "llama")
