"""`best/`: the checkpoint with the best score, out of `keep_checkpoint_max`'s reach."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from tpu_trainer.checkpoints import files, listing
from tpu_trainer.common.errors import UsageError

Scores = Mapping[str, Any]


class BestCheckpoint:
    """Use it under the evaluator's lease. Being killed at any point leaves a whole checkpoint."""

    def __init__(self, folder: str, metric: str, higher_is_better: bool) -> None:
        self.folder = folder
        self._metric = metric
        self._sign = 1 if higher_is_better else -1

    @property
    def path(self) -> str | None:
        listed = listing.named_in_list(self.folder)
        return listed[-1] if listed else None

    def stage(self, checkpoint: str) -> str:
        """Takes a copy before it is scored, since the trainer may delete it meanwhile."""
        copy = os.path.join(self.folder, os.path.basename(checkpoint))
        return copy if copy == self.path else files.copy(checkpoint, self.folder)

    def offer(self, staged: str, scores: Scores, earlier: Iterable[Scores]) -> None:
        if self._metric not in scores:
            raise UsageError(
                f"The best checkpoint is chosen by one of {sorted(scores)}; "
                f"received {self._metric!r}."
            )
        kept = self.path
        rivals = [
            each for each in earlier if kept and each["global_step"] == files.step_in_name(kept)
        ]
        if not rivals or self._merit(scores) > self._merit(rivals[0]):
            listing.write_list(self.folder, [staged])

    def discard_the_rest(self) -> None:
        for path in files.numbered_in(self.folder):
            if path != self.path:
                files.delete(path)

    def _merit(self, scores: Scores) -> float:
        value = scores.get(self._metric)
        return -math.inf if value is None or math.isnan(value) else self._sign * float(value)
