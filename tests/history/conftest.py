from tests.cli.conftest import cli  # noqa: F401
from tests.mirror.conftest import far, link, near  # noqa: F401
from tests.storage.conftest import impatient, place, start  # noqa: F401
