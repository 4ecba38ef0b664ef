"""The targets: their order, their balance, and whether they belong to the inputs."""

import torch
from torch import Tensor
from torch.nn import functional

from ..context import CheckContext, CheckResult
from ..datasets import samples_of
from ..replayer import SkipCheck

_MAX_ROWS, _MAX_COLUMNS = 1500, 2048


def _sample_labels(ctx: CheckContext) -> list[Tensor]:
    """Each batch's labels if there is one for each sample. Empty otherwise, as for tokens."""
    recorded, call = ctx.batches[0]
    is_one_each = call.target.ndim and len(call.target) in recorded.inputs()[0].tensor.shape[:2]
    labels = ctx.labels
    return labels if is_one_each and labels and len(labels[0]) == len(call.target) else []


def _training_set_labels(ctx: CheckContext) -> Tensor:
    targets = [y for _, y in samples_of(ctx.splits.train, 200) if y is not None]
    return torch.tensor([float(each) for each in targets if each.numel() == 1])


def unshuffled(ctx: CheckContext) -> CheckResult:
    cure = "Shuffle the training data, as with DataLoader(..., shuffle=True)."
    if len(ctx.batches) < 4:
        raise SkipCheck("Too few batches were recorded.")
    if not (batches := _sample_labels(ctx)):
        targets = [x.target.flatten().float() for _, x in ctx.batches if x.is_regression]
        if not targets or len(targets[0]) != len(ctx.batches[0][1].target) or len(targets[0]) < 8:
            return None
        in_order = all((x.diff() >= 0).all() or (x.diff() <= 0).all() for x in targets)
        if not in_order or torch.unique(torch.cat(targets)).numel() < 3:
            return None
        return f"In all {len(targets)} batches the targets come in order of their size. {cure}"
    labels = torch.cat(batches)
    # Batches too small to judge are joined, since then it is their sequence that is sorted.
    batches = [
        x for x in (batches if len(batches[0]) >= 8 else torch.split(labels, 16)) if len(x) > 1
    ]
    alike = float(torch.cat([x[1:] == x[:-1] for x in batches]).float().mean())
    shares = torch.unique(labels, return_counts=True)[1] / len(labels)
    if len(shares) == 1 and len(whole := _training_set_labels(ctx)):
        shares = torch.unique(whole, return_counts=True)[1] / len(whole)
    chance = float(shares.square().sum())
    if len(labels) < 48 or chance > 0.9 or alike < 1 - 0.25 * (1 - chance):
        return None
    return (
        f"Of {len(labels):,} samples seen, {alike:.0%} have the label of the one before, against "
        f"{chance:.0%} by chance for the {len(shares)} classes seen. So the model learns one class "
        f"at a time and forgets the rest. {cure}"
    )


def one_class(ctx: CheckContext) -> CheckResult:
    if not (batches := _sample_labels(ctx)):
        return None
    labels = torch.cat(batches)
    classes, counts = torch.unique(labels, return_counts=True)
    share, common = float(counts.max() / len(labels)), int(classes[counts.argmax()])
    if len(classes) == 1:
        is_contrastive = ctx.batches[0][1].last_ops[0] in ("Cat", "Div", "Mul")
        if (
            is_contrastive
            or len(labels) < 48
            or torch.unique(_training_set_labels(ctx)).numel() > 1
        ):
            return None
        return (
            f"All {len(labels):,} labels that were seen are {common}, so there is nothing to tell "
            "apart. Check how the labels are made, and shuffle before you split or cut the data."
        )
    if share < 0.85:
        return None
    ctx.skip_before_step(100)
    answers = torch.cat([x.loss_call.predicted_classes() for x in ctx.replayed if x.loss_call])
    if (answers != common).any() or len(answers) * (1 - share) < 3:
        return None
    return (
        f"The model answers {common} for all {len(answers):,} samples tried, and is right "
        f"{share:.0%} of the time only because that class is so common. Weight the loss or sample "
        "the rare classes more often, and judge by recall."
    )


def labels_unrelated(ctx: CheckContext) -> CheckResult:
    """Reported if neither the model nor two simple learners find a link that generalises."""
    ctx.skip_before_step(60)
    valid = ctx.curve("valid/loss")
    if not ctx.is_stuck:
        train = ctx.curve("train/loss")
        if len(valid) < 2 or len(train) < 20:
            return None
        # The loop's curves may be on another scale than the plain error.
        scale = min(max(float(train[-20:].mean()) / max(ctx.error, 1e-9), 0.5), 1)
        if not valid.min() > 0.95 * ctx.baseline * scale:
            return None
    elif ctx.error > 1.3 * ctx.baseline:
        return None
    rows, targets = _table(ctx)
    if len(rows) < 100:
        raise SkipCheck("Too few different samples were recorded.")
    if _z_score_of_link(rows, targets) > 3:
        return None
    return (
        f"In {len(rows):,} samples, alike inputs have alike targets no more often than with "
        "shuffled targets, and the model does no better than guessing on new ones. Check that the "
        "inputs and the targets are shuffled, sorted and split together."
    )


def _table(ctx: CheckContext) -> tuple[Tensor, Tensor]:
    """The distinct inputs as rows of numbers, with their targets."""
    pairs = [(recorded.inputs()[0].tensor.cpu(), x) for recorded, x in ctx.batches]
    first, call = pairs[0]
    is_tokens = not first.is_floating_point()
    if len(first) != len(call.target) or (ctx.labels and not _sample_labels(ctx)):
        raise SkipCheck("It needs one target for each sample.")
    if first[0].numel() <= 4 if is_tokens else torch.unique(first).numel() <= 3:
        raise SkipCheck("On such inputs a hard rule, like parity, looks the same as none.")
    if is_tokens:
        words = [x.flatten(1).long() % _MAX_COLUMNS for x, _ in pairs]
        rows = torch.cat([torch.zeros(len(x), _MAX_COLUMNS).scatter_(1, x, 1) for x in words])
    else:
        width = min(first[0].numel(), _MAX_COLUMNS)
        pool = functional.adaptive_avg_pool1d
        rows = torch.cat([pool(x.float().reshape(len(x), 1, -1), width)[:, 0] for x, _ in pairs])
    if ctx.labels:
        targets = functional.one_hot(
            torch.unique(torch.cat(ctx.labels), return_inverse=True)[1]
        ).float()
    else:
        targets = torch.cat([x.target.cpu().float().reshape(len(x.target), -1) for _, x in pairs])
    keep = list({hash(x.numpy().tobytes()): i for i, x in enumerate(rows)}.values())[:_MAX_ROWS]
    return rows[keep], targets[keep]


def _z_score_of_link(rows: Tensor, targets: Tensor) -> float:
    """How far the targets' agreement stands above that of shuffled ones, in standard deviations.

    Between nearest neighbours, and along the inputs and their sizes, whichever is the most.
    """
    rows = ((rows - rows.mean(0)) / rows.std(0)).nan_to_num(0, 0, 0)
    targets = targets - targets.mean(0)
    distances = torch.cdist(rows, rows).fill_diagonal_(torch.inf)
    near, sizes = distances.topk(5, largest=False).indices, rows.abs() - rows.abs().mean(0)

    def agreement(y: Tensor) -> Tensor:
        along = [(each.T @ y).square() for each in (rows, sizes)]
        return torch.stack([(y[near].sum(1) * y).sum(), *(x.sum() for x in along)])

    order = torch.Generator().manual_seed(0)
    shuffled = (targets[torch.randperm(len(rows), generator=order)] for _ in range(30))
    by_chance = torch.stack(list(map(agreement, shuffled)))
    return float(((agreement(targets) - by_chance.mean(0)) / by_chance.std(0)).nan_to_num().max())
