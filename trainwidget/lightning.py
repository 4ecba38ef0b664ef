"""The dashboard for Lightning: ``tw.lightning.fit(trainer, module, loader)``."""

try:
    from .integrations.lightning.watch import Watch, fit, start
except ModuleNotFoundError as error:
    error.msg += '. trainwidget.lightning needs the extra "lightning": pip install lightning'
    raise

__all__ = ["Watch", "fit", "start"]
