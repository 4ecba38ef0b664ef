"""The dashboard. It reads a run's record and sends it commands, and knows nothing of loops."""

from .dashboard import Dashboard

__all__ = ["Dashboard"]
