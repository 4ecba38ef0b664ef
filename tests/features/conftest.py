from tests.fixtures import attended, quiet_and_strict  # noqa: F401
