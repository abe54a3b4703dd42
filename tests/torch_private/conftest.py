from tests.distributed.conftest import launcher, run  # noqa: F401
