"""The whole training set, judged with the weights along the run. The answer is JSON-ready."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...data.indexed import IndexedSet
from ...torchutil.tensors import size_of
from ...views._context import Subject
from .judge import Judge
from .portraits import portraits
from .weight_history import Weights, swap_weights

_TRIAL_SAMPLES = 32
_MOST_BYTES = 128 * 2**20  # of batches that are read once and kept
_LEAST_BATCH = 8


def ranking(
    subject: Subject,
    data: IndexedSet,
    checkpoints: list[tuple[float, Weights]],
    shown: int,
    breathe: Callable[[], None],
) -> dict[str, Any]:
    """Worst first, with portraits of the first ``shown``. ``breathe`` may raise to call it off."""
    rows, size, schema = data.rows, max(data.batch_size, _LEAST_BATCH), subject.schema
    judge = Judge(subject, data.batch(rows[:: len(rows) // min(_TRIAL_SAMPLES, 2 * size) + 1]))
    kept, room = dict[int, Any](), _MOST_BYTES
    score, answers = torch.zeros(len(rows), device="cpu"), []
    for share, weights in checkpoints:
        judged = []
        with swap_weights(subject.model, weights):
            for start in range(0, len(rows), size):
                breathe()
                if (batch := kept.get(start)) is None:
                    batch = data.batch(rows[start : start + size])
                    if (room := room - size_of(batch)) >= 0:
                        kept[start] = batch
                judged.append(judge(batch))
        scores, label, answer = map(torch.cat, zip(*judged, strict=True))
        score += share * scores
        answers.append(answer)
    shares = torch.tensor([share for share, _ in checkpoints], device="cpu")[:, None, None]
    if judge.task == "values":
        answer = (shares * torch.stack(answers)).sum(0)
    else:
        answer = _vote(torch.stack(answers), shares.sqrt())  # the late ones are by heart
    order = score.nan_to_num(-torch.inf).argsort(descending=True, stable=True)
    worst = [rows[each] for each in order.tolist()]
    return {
        "index": [schema.rows[row] for row in worst] if schema.rows else worst,
        "score": [each if abs(each) < torch.inf else None for each in score[order].tolist()],
        "label": _cells(label[order]),
        "predicted": _cells(answer[order]),
        "classes": list(schema.classes),
        "portraits": portraits(data, worst[:shown], schema, subject.tokenizer),
    }


def _vote(answers: Tensor, shares: Tensor) -> Tensor:
    """The answer that has the largest share of the votes."""
    support = torch.stack([(shares * (answers == each)).sum(0) for each in answers])
    return answers.gather(0, support.argmax(0, keepdim=True))[0]


def _cells(values: Tensor) -> list[Any]:
    return [row[0] if len(row) == 1 else row or None for row in values.tolist()]
