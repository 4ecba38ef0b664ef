"""A run's views and samples in its folder."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ..core.facts import Scene
from ..core.record import Record
from ..core.samples.store import Sample
from . import files

Kept = Mapping[str, Sequence[Sample]]
_SAMPLE_FILE = re.compile(r"(.+)-(\d{1,9})-([0-9a-f]{12})\.(png|txt)")
_SHORTENED = "+name"  # no quoted name has a plus


class PictureWriter:
    """Its ``counts`` of writes go into the status, and tell a reader when to read again."""

    def __init__(self, folder: Path, record: Record) -> None:
        self._folder, self._record = folder, record
        self._views: tuple[Scene, ...] = ()
        self._kept: Kept = {}
        self._written: set[Sample] = set()
        self.counts = {"views": 0, "samples": 0}

    def resume(self) -> None:
        """Give the record the samples that the folder has from an earlier job."""
        self._kept = self._record.samples.kept = _samples_in(self._folder)
        self._written = {each for samples in self._kept.values() for each in samples}

    def write(self) -> None:
        """Write what is new. After an error, the next call tries again."""
        if (views := self._record.views) is not self._views:
            files.write(self._folder / files.VIEWS, files.as_json(files.STAMP | {"views": views}))
            self._views = views
            self.counts["views"] += 1
        if (kept := self._record.samples.kept) is not self._kept:
            self._write_samples({each for samples in kept.values() for each in samples})
            self._kept = kept

    def _write_samples(self, wanted: set[Sample]) -> None:
        for sample in self._written - wanted:
            self._file_of(sample).unlink(missing_ok=True)
            self._written.remove(sample)
            self.counts["samples"] += 1
        for sample in wanted - self._written:
            if (data := sample.read()) is not None:
                (self._folder / files.SAMPLES).mkdir(exist_ok=True)
                if (stem := _stem_of(sample.name)).endswith(_SHORTENED):
                    name = sample.name.encode(errors="surrogatepass")
                    files.write(self._folder / files.SAMPLES / stem, name)
                files.write(self._file_of(sample), data)
            self._written.add(sample)
            self.counts["samples"] += 1

    def _file_of(self, sample: Sample) -> Path:
        name = f"{_stem_of(sample.name)}-{sample.step:06}-{sample.key:012x}.{sample.kind}"
        return self._folder / files.SAMPLES / name


def _stem_of(name: str) -> str:
    """A sample's name in a file's. If shortened, a file named by the stem has all of it."""
    stem = quote(name, safe="", errors="surrogatepass")
    digest = hashlib.blake2b(stem.encode(), digest_size=6).hexdigest()
    return stem if len(stem) <= 200 else f"{stem[:60]}-{digest}{_SHORTENED}"


def read(folder: Path, record: Record, counts: Any, before: Any) -> None:
    """Bring the record up to date. ``before`` are the counts that it has seen, if any."""
    if not isinstance(counts, dict):  # a folder of version 1
        return
    if not before or counts.get("views") != before.get("views"):
        record.views = _views_in(folder, record.views)
    if not before or counts.get("samples") != before.get("samples"):
        record.samples.kept = _samples_in(folder)


def _views_in(folder: Path, known: tuple[Scene, ...]) -> tuple[Scene, ...]:
    """The saved views. A damaged file becomes an error picture, and the run still opens."""
    file = folder / files.VIEWS
    try:
        files.check_stamp(file, content := json.loads(file.read_bytes()))
        scenes = [_scene(saved) for saved in content["views"]]
    except FileNotFoundError:
        return ()
    except (ValueError, TypeError, LookupError, files.FolderError):
        return (Scene("error", {"text": f"{file} is damaged."}, title="views"),)
    # Unchanged objects are reused, since the screen tells by identity what it need not send again.
    for index, (new, old) in enumerate(zip(scenes, known, strict=False)):
        if new.backdrop == old.backdrop:
            scenes[index] = old if new == old else replace(new, backdrop=old.backdrop)
    return tuple(scenes)


def _scene(saved: Mapping[str, Any]) -> Scene:
    step = None if saved["step"] is None else int(saved["step"])
    words = {name: str(saved[name]) for name in ("caption", "title")}
    backdrop = saved["backdrop"] and dict(saved["backdrop"])
    return Scene(saved["kind"], dict(saved["content"]), backdrop=backdrop, step=step, **words)


def _samples_in(folder: Path) -> Kept:
    """List the saved samples by name. Their contents are read only on request."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in list(os.scandir(folder / files.SAMPLES)):
            if (match := _SAMPLE_FILE.fullmatch(entry.name)) and not entry.is_symlink():
                stem, step, key = match[1], int(match[2]), int(match[3], 16)
                kind: Any = match[4]
                with suppress(FileNotFoundError, UnicodeError):
                    if stem.endswith(_SHORTENED):
                        stem = quote(Path(entry).with_name(stem).read_bytes())
                    name = unquote(stem, errors="surrogatepass")
                    found.append(Sample(name, step, key, kind, entry.stat().st_size, Path(entry)))
    kept: dict[str, list[Sample]] = {}
    for sample in sorted(found, key=lambda each: (each.step, each.name)):
        kept.setdefault(sample.name, []).append(sample)
    return kept
