"""One run in several processes, or in one of its own.

With ``processes=``:

- Your model and optimizer receive the weights at each pause and at the end.
- ``predict``, ``evaluate``, ``hold`` fetch the present weights first. Changes that you make to the
  model here are not sent: they are overwritten, with a warning.
- Callbacks, knobs, ``on_begin`` run there, on copies. A callback's ``state_dict`` comes back at
  the end.
- Prints and warnings go to the Output pane.
- An error is raised by ``wait()``, and the dashboard shows your frames. A process that was killed
  is named with its signal, and the model gets the last checkpoint.
- What cannot be sent, such as a generator, a lock or an open file, is named at the call.
- Settings: torch's precision, determinism and backend flags carry over, as does the start method of
  ``multiprocessing``.
- An interrupt never ends the process. It pauses a run that you are waiting for.
- Without ``folder``: the process ends with the kernel.
- With ``folder``: it outlives the kernel. The Output pane gives its process id.
  ``tw.open_run(folder)`` finds it again, and can stop it. VS Code, Windows and a container that
  stops end every descendant of the kernel: there, resume from the folder, or start the job as a
  script.
- Once the run has ended: the process is gone. ``add_epochs`` and ``add_phase`` start a new one;
  ``undo`` and ``rewind`` are refused.
- Not available: ``save`` (give ``folder`` at the start), and ``add_phase`` of a phase with
  ``on_begin``, ``data`` or a ``Schedule``.

With ``Trainer`` on several ranks:

- Arrays, a Dataset, a DataLoader over one are sharded, and reshuffled each epoch. Rank 0 draws the
  order from the loader's sampler. A ``DistributedSampler`` is not needed, and is replaced.
- Another iterable is read whole by every rank, which keeps its own batches. It must give all ranks
  the same ones; if the first differs it is refused.
- Uneven last batches are weighed by their samples. Nothing is padded, and metrics are exact over
  all ranks, to float32. A step has at most 62 metrics.
- Commands take effect at the same step on every rank. Rank 0's count: a call or a callback on
  another rank does nothing, and returns at once.
- Phases, undo, rewind, rescue, ``find_lr`` work while the job lives. DDP is rebuilt whenever the
  trainable weights change. With more than two ranks a rewind is exact only to float tolerance.
- Parameters that the loss does not use are found in a phase's first 20 steps. One that falls out
  of use later raises DDP's error.
- ``seed``: rank *r* gets ``seed + r``. The shuffle is shared.
- A pause may last any time: paused ranks exchange a heartbeat on the CPU. One collective may take
  30 minutes.
- Files and output come from rank 0 alone. A checkpoint holds every rank's random state, so it
  resumes on as many ranks.
- A lost rank fails the run. Start it again with ``if_exists="resume"``.
"""
