"""Training in one call, from data as people hold it."""

from .calls import train_classifier, train_forecaster, train_regressor

__all__ = ["train_classifier", "train_forecaster", "train_regressor"]
