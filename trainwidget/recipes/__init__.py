"""Training in one call, from data as people hold it."""

from .calls import load, train_classifier, train_forecaster, train_regressor

__all__ = ["load", "train_classifier", "train_forecaster", "train_regressor"]
