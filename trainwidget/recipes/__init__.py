"""Training in one call, from data as people hold it.

The split is shuffled, and is the same in every call unless ``seed`` changes it. A classifier's
split is stratified, and a class with one member stays in training. Equal rows stay on one side,
whatever their ids. The exception is a table of a few categories, whose rows are equal by chance: up
to 20 different rows, or half of all combinations with over five rows to each. A resume without a
``seed`` has the stored split.

Every keyword of ``Trainer`` and ``fit`` passes through: ``show``, ``batch_size``, ``loss``,
``metrics``, ``scheduler``, ``callbacks``, ``views``, ``knobs``, ``folder``, ``replay`` and the
rest. ``phases`` replaces ``epochs``, the schedule and ``patience``.

What is in doubt is named, with its row and column:

- dates such as ``01/02/2024`` that no row settles; ``1,200`` with no cell that shows the decimal
  mark; an infinite value; a later column with no cell written as in training: an error.
- other text among numbers or dates: a warning; it is a gap. A column with much of it is left out.
- a gap in numbers that had none in training: a warning; it is the mean.
- a row that lacks the named target: a warning; the row is left out.

A frame of numbers with no gaps goes to the model as it is, like an array, if ``y`` comes as values
or the model is your own. The small model never gets the column that ``y`` was taken from.

With ``model=None`` the model scales its own inputs and targets, by the training rows alone. So
``run.model`` takes raw values, and the scale is saved with its weights. It uses float64 if float32
would blur the data, such as values near 1e9 that differ by 1.

- ``(N, features)``: two hidden layers of 256.
- ``(N, channels, time)``, ``(N, channels, height, width)``: three convolutions with BatchNorm.
- a forecaster's windows: the last value, plus a change from a linear layer and two hidden layers of
  128.

Their squared-error loss has no units. About 1 is what predicting the mean scores, or for a
forecaster what repeating the last value scores.

To train a small model further, give ``run.model`` to the same function. It keeps its scale and its
kind of loss. A frame with the same columns is read as it was before, and familiar labels keep their
classes unless you give ``classes=``. A forecaster needs the same ``window``, ``horizon`` and
``target``. Without a ``seed`` the same rows are split as before. Another ``seed``, ``valid`` or
table draws a new split, whose validation may hold rows that the model has trained on.
"""

from .calls import load, train_classifier, train_forecaster, train_regressor

__all__ = ["load", "train_classifier", "train_forecaster", "train_regressor"]
