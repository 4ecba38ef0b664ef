"""From the user's data to batches, and a pass over them whose position can be restored.

How the ``train`` and ``valid`` of ``fit`` are read:

- An ``(X, y)`` pair of tensors, arrays, pandas objects or lists; a mapping or a nested tuple of
  such columns; a ``TensorDataset``: Batched by slicing, on a CUDA device if it takes under a
  quarter of the free memory there. float64 becomes the model's type.
- A ``Dataset``, or a list of ``(x, label)`` samples: Batched with torch's default collation. A list
  of numbers becomes a tensor, and float64 becomes the model's type.
- An ``IterableDataset``: Batched in its own order.
- A ``DataLoader``, a list of batches, or another iterable of batches: Used as it is. An epoch ends
  when it is exhausted, whatever ``len`` says.
- A generator: As above, for one pass. A second epoch fails the run, and there is no undo.

Data that the trainer batches is shuffled by ``torch.randperm(n,
generator=torch.Generator().manual_seed(seed + epoch))``, with ``epoch`` counted from 0. A list of
bare tensors is read as columns and not as batches. A sampler, dataset or loader with ``set_epoch``
is told the same ``epoch`` before each pass of training. If the model has BatchNorm, a last batch of
one sample joins the batch before it.

For torch's own classification and regression losses, targets are cast to the type that the loss
needs, and ``(N,)`` is aligned with an output of ``(N, 1)``. Other mismatches in a regression are
refused with both shapes. A loss of your own gets the output and the target as they are, and is
refused if it subtracts an ``(N,)`` from an ``(N, 1)``.
"""
