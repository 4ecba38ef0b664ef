"""The dashboard for Hugging Face: ``tw.transformers.train(trainer)``."""

try:
    from .integrations.transformers.watch import Watch, start, train
except ModuleNotFoundError as error:
    error.msg += (
        '. trainwidget.transformers needs the extra "transformers": '
        "pip install transformers accelerate"
    )
    raise

__all__ = ["Watch", "start", "train"]
