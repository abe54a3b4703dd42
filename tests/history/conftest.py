from tests.cli.conftest import cli  # noqa: F401
from tests.storage.conftest import impatient, place, start  # noqa: F401
