"""A run's folder: what keeps it on disk, and the transport between processes.

A folder that holds other files is never written to. One run at a time writes to a folder; a second
gets ``tw.FolderError``. A run is named after its folder, unless ``name=`` is given.

``run.save(folder)`` writes a run, live or ended, to a new folder and keeps it there from then on. A
failed run is saved without a checkpoint until it is rewound. A run cannot be saved once a later run
has trained its model.

A checkpoint is written at the start, at a pause if anything has changed, after a rewind, and at the
end. None is written after a failure, so a failed run resumes from before it. In between,
``checkpoint_every`` decides:

- ``tw.Every(steps=n)``, ``tw.Every(epochs=n)``: at each multiple of ``n``. A kill loses at most
  that interval.
- ``None`` (default): at the end of an epoch, once the gap has passed; every 10 minutes within an
  epoch. A kill loses at most the gap plus one epoch, and no more than 10 minutes.

The gap is as long as the run has trained so far, from one second up to five minutes, which a
network drive can bear. It is 20 times what the last checkpoint took if that is longer.
Interventions made since the last checkpoint are lost with its steps. Training waits while a
checkpoint is written.

If the disk fills up, the run warns, keeps its last good checkpoint, goes on training and tries
again at the next interval. ``run.save`` raises ``tw.CommandError`` instead. A folder that cannot be
written to at the start is an error at the call.

At a resume:

- More ``epochs`` for the present phase, the last one or a later one: The run trains on to the new
  length. For a phase that has begun, the journal records ``add_epochs``.
- More phases at the end of ``phases``: They are added.
- The run had finished, or a callback had stopped it: The weights and the history are loaded, and
  nothing trains.
- The run was stopped from outside, failed or was killed: It goes on.
- A phase had been added with ``on_begin``, ``data`` or a scheduler object: Put it at the end of
  ``phases``, since a file holds no code.
- Another model, optimizer class, parameter grouping, ``monitor`` or plan: ``tw.FolderError``.
- In a one-call function: other columns, classes or targets, another order of them, or another
  validation split: ``tw.FolderError``.
- Other training data, or another ``lr``, ``weight_decay`` or other number in the optimizer:
  ``tw.FolderError``. Change the rate with ``set_lr`` or a new phase.
- ``log.jsonl`` is lost or damaged: It goes on, with a warning that says which steps the history
  lacks.
- A damaged checkpoint, or a newer format: ``tw.FolderError``.

A refusal names the file, and leaves the model and the folder untouched.

A resume that cannot be exact goes on, with a warning that says why:

- The dataset has a random generator of its own.
- ``accumulate``, ``clip_norm``, ``precision``, the kind of device or the version of torch has
  changed. For data that the trainer batches, ``batch_size`` and ``shuffle`` are the checkpoint's.
- A callback that had state is missing, or has moved in the list.
- A callback's or a scheduler's ``state_dict()`` held more than numbers, text, tensors, lists,
  tuples, sets and dicts. That state is left out, with a warning at the first checkpoint too. NumPy
  scalars come back as Python numbers, and every mapping but a ``Counter`` as a ``dict``.

The files of a folder, in format version 3:

- ``latest.pt``: ``format``, ``version``, ``model`` (a ``state_dict``), ``progress``, ``log``
  (``length`` and ``crc``, as in the status), ``job`` (what a resume compares), ``stopped_itself``,
  ``left_out`` and ``state``: the optimizer, schedule, plan, position, random states, callbacks and
  best weights. A watched loop's has its variables and the ``place`` in its code.
- ``diverged.pt``: The same, written while the loss has exploded. A resume ignores it.
- ``best.pt``: ``format``, ``version``, ``model``, ``monitor``, ``epoch``, ``step``, ``value``. It
  is updated with ``latest.pt``.
- ``status.json``: ``format``, ``version``, ``writer`` (an id), ``beat``, ``time``, ``open`` (false
  once the writer has left), ``log`` (how many bytes of the log count, and their CRC-32) and
  ``run``: the state, progress, plan, rate, notice, output and so on.
- ``log.jsonl``: The history and the journal: one JSON object a line, only ever appended.
- ``frozen-*.pt``: ``frozen``: tensors by name and checksum. Other files refer to one as
  ``{"trainwidget.frozen": key}``. ``tw.load_weights`` puts them together.
- ``snapshots/*.pt``: A ``state`` for undo, with its ``step`` and where it lies in the history. They
  may be deleted.
- ``views.json``: ``format``, ``version`` and ``views``: the last picture of each, as data.
- ``samples/<name>-<step>-<key>.png``, ``.txt``: A logged image or text. In the log, the series
  ``/samples/<name>`` holds the keys of a branch.
- ``commands/watching``: Left each second by a reader whose dashboard is on screen, so that the job
  draws its views.
- ``commands/<name>.json``: ``writer``, ``kind``, ``args``, ``source``. The job checks each, applies
  it once in the order of the names, and deletes it.
- ``writer.lock``, ``writer.id``: The operating system's lock, and the id of the last writer.

Every file but the log is written as ``<name>.partial`` and then renamed. Checkpoints are zip files
whose checksums are verified before a resume. A resume cuts the log to the checkpoint's length.

A line of the log has any of these keys, applied in this order:

- ``keep``, ``keep_events``, ``keep_branches``: After a rewind: how many ``points`` of each curve
  and ``epochs``, events and branches stay.
- ``points``: ``{name: [steps, values]}`` to append. A value may be ``NaN``, ``Infinity`` or
  ``-Infinity``.
- ``epochs``, ``events``: Epoch rows and journal entries to append.
- ``branch``: The current branch's number.
- ``branches``: New other branches: ``name``, ``number``, ``parent``, ``step`` and ``cut``, and how
  each differs from the current one, with the keys above.
- ``tree``: All other branches, as ``[number, parent, step, cut]``.
- ``answers``: By command name: ``{"result": …}``, ``{"sweep": …}``, or ``{"refusal": type, "text":
  …}``.
"""

from .files import FolderError, holds_run
from .latest import read_checkpoint
from .locks import FolderLock, check_folder, claim
from .reader import Reader
from .writer import Writer

__all__ = [
    "FolderError",
    "FolderLock",
    "Reader",
    "Writer",
    "check_folder",
    "claim",
    "holds_run",
    "read_checkpoint",
]
