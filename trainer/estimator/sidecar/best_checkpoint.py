"""`best/`: a copy of the best checkpoint, which `keep_checkpoint_max` never prunes."""

import contextlib
import dataclasses
import functools
import json
import numbers
import os
import random
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tpu_trainer.checkpoints import FolderInUseError, Lease, Scratch, bundle, state_file
from tpu_trainer.common import ownership, storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.json_text import dumps
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.sidecar.results import merit

FORMAT_VERSION = 1

Scores = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class _Kept:
    path: str | None = None
    scores: Scores | None = None  # An earlier release stored none.
    is_foreign: bool = False  # Someone else keeps a list of checkpoints there.


class BestCheckpoint:
    """Keeps the best checkpoint in `folder`, which a sidecar and a trainer may share.

    A kill at any point leaves a complete checkpoint. A comment at the end of the folder's state
    file has that checkpoint's scores, and marks the file as ours.
    """

    def __init__(self, folder: str, metric: str, higher_is_better: bool) -> None:
        self.folder = folder
        self._metric = metric
        self.merit = functools.partial(merit, metric=metric, higher_is_better=higher_is_better)
        self._has_given_up = False

    @property
    def path(self) -> str | None:
        return None if self._has_given_up else self._kept().path

    @contextlib.contextmanager
    def staging(self, checkpoint: str) -> Iterator[str]:
        """Yields a private copy to score and offer, since the trainer may delete the original.

        On a disk the copy is a hard link. From a bucket it is the download, which is needed anyway.
        """
        if not storage.is_local(checkpoint):
            with bundle.readable(checkpoint) as staged:
                yield staged
            return
        parent = os.path.dirname(self.folder) if storage.is_local(self.folder) else None
        with contextlib.closing(Scratch(parent)) as scratch:
            bundle.link(checkpoint, staged := scratch.path_for(checkpoint))
            yield staged

    def offer(self, staged: str, scores: Scores, earlier: Iterable[Scores]) -> None:
        """Keeps `staged` if it beats the current best, whose scores may be among `earlier`."""
        if self._metric not in scores:
            raise UsageError(
                f"The best checkpoint is chosen by one of {sorted(scores)}; "
                f"received {self._metric!r}."
            )
        by_step = {each["global_step"]: each for each in earlier}
        if self._has_given_up or not self._wins(scores, self._kept(), by_step):
            return
        with self._turn():
            kept = self._kept()
            if not self._wins(scores, kept, by_step):
                return
            place = bundle.copy(staged, self.folder, sparing=kept.path)
            numeric = {k: float(v) for k, v in scores.items() if isinstance(v, numbers.Real)}
            note = {"format_version": FORMAT_VERSION, "checkpoint": os.path.basename(place)}
            state_file.write_list(self.folder, [place], dumps({**note, "scores": numeric}))
            for path in bundle.numbered_in(self.folder):
                if path != place:
                    ownership.delete(path)
            ownership.delete_drafts(self.folder)

    def _wins(self, scores: Scores, kept: _Kept, by_step: Mapping[Any, Scores]) -> bool:
        step = bundle.step_in_name(kept.path or "")
        # A list without scores is an earlier release's only if its checkpoint is one of this run's.
        is_stranger = kept.scores is None and step not in (*by_step, scores.get("global_step"))
        if kept.is_foreign or (kept.path and is_stranger):
            logger.warning(
                "%s holds something that tpu-trainer did not write, so no best checkpoint is kept "
                "there. Move it to have one.",
                self.folder,
            )
            self._has_given_up = True
            return False
        if kept.path is None or not bundle.is_visible(kept.path):
            return True
        rival = by_step.get(step, kept.scores)
        return rival is None or self.merit(scores) > self.merit(rival)

    def _kept(self) -> _Kept:
        if os.path.isfile(self.folder) or os.path.isdir(state_file.path_of(self.folder)):
            return _Kept(is_foreign=True)
        content = storage.read(state_file.path_of(self.folder)) or b""
        if not content.strip(b"\0 \r\n"):
            return _Kept()
        text, _, comment = content.decode(errors="replace").partition("\n# ")
        paths = state_file.parse(content, self.folder)
        if len(paths) == 1 and text.strip() == state_file.text_of(self.folder, paths).strip():
            if not comment and bundle.has_usual_name(paths[0]):
                return _Kept(paths[0])
            with contextlib.suppress(ValueError, TypeError, KeyError):
                note = json.loads(comment)
                is_readable = note["format_version"] <= FORMAT_VERSION
                if is_readable and note["checkpoint"] == os.path.basename(paths[0]):
                    return _Kept(paths[0], dict(note["scores"]))
        return _Kept(is_foreign=True)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            while True:
                try:
                    held.enter_context(Lease(self.folder, "keeper of the best checkpoint"))
                    break
                except FolderInUseError:
                    time.sleep(random.SystemRandom().uniform(0.05, 0.5))
            yield
