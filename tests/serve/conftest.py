import pytest

from tests.servers import start_server


@pytest.fixture(scope="session")
def server(tiny_vit, tiny_llama, cache_dir):
    """One server for all tests, with the models "vit" and "llama". Leave both as they are."""
    models = (f"vit={tiny_vit}", f"llama={tiny_llama}")
    with start_server(*models, "--backend=native", "--cache-dir", cache_dir) as server:
        yield server
