import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    """No client reports to its makers, or writes to the home folder."""
    home = str(tmp_path_factory.getbasetemp() / "wandb-home")
    settings = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), home),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
