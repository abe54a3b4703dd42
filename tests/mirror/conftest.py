from tests.storage.conftest import impatient, place, proxy, start  # noqa: F401
