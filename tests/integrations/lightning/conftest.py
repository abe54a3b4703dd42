import pytest
from lightning.pytorch.utilities.seed import isolate_rng


@pytest.fixture(autouse=True)
def _own_random_state():
    with isolate_rng():
        yield
