"""Ties each stored score to the weights and the input that produced it, and maintains `best/`.

A step number identifies neither: a run may roll back and reach the step again, and its data may
change.
"""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tpu_trainer.checkpoints import bundle, checkpoints_of_run
from tpu_trainer.common import json_text, storage
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.sidecar.best_checkpoint import BestCheckpoint
from tpu_trainer.estimator.sidecar.results import Line, Results

Scores = dict[str, Any]

# Marks a folder's first input if no one can give its fingerprint, so that a trainer and a sidecar
# that start together agree.
_FIRST_INPUT = "0" * 16


class Scoreboard:
    """The scores of a folder's checkpoints on one input. Those on other inputs do not count.

    Args:
        model_dir: Where the checkpoints are.
        name: As for `evaluate`. It also names the folder of the best checkpoint.
        evaluate: Scores the checkpoint at a path.
        fingerprint: Changes whenever the input does. None if the caller cannot tell.
        metric, higher_is_better: What makes a checkpoint the best.
    """

    def __init__(
        self,
        model_dir: str,
        name: str | None,
        evaluate: Callable[[str], Mapping[str, Any]],
        fingerprint: str | None,
        metric: str = "loss",
        higher_is_better: bool = False,
    ) -> None:
        self.results = Results(os.path.join(model_dir, _with_name("eval", name)))
        self.best = BestCheckpoint(best_folder(model_dir, name), metric, higher_is_better)
        self._model_dir = model_dir
        self._evaluate = evaluate
        self._fingerprint = fingerprint
        self._metric = metric
        self._trusted: set[str | None] = {fingerprint} if fingerprint else set()
        self._lines: list[Line] = []
        self._lines_ranked = -1
        self._weights: dict[str, str] = {}  # By path.
        self._computed: dict[str, Scores] = {}  # By weights.
        self._said_to_be_gone: Line | None = None

    def reload(self) -> None:
        """A trainer and a sidecar may both add lines."""
        self._lines = self.results.lines()

    def checkpoints(self) -> list[str]:
        """The run's, in order of step."""
        return checkpoints_of_run(self._model_dir)

    def forget_weights(self) -> None:
        """Call it when a checkpoint may have been written again."""
        self._weights.clear()

    def weights_of(self, checkpoint: str) -> str | None:
        """A digest of its index, which has each tensor's checksum. None if it is not there."""
        if checkpoint not in self._weights and (digest := _digest(checkpoint)):
            self._weights[checkpoint] = digest
        return self._weights.get(checkpoint)

    def note_weights(self, checkpoint: str, copy: str) -> str | None:
        """`weights_of`, read afresh from a copy on this machine."""
        self._weights.pop(checkpoint, None)
        if digest := _digest(copy):
            self._weights[checkpoint] = digest
        return digest

    def stored(self, checkpoint: str) -> Line | None:
        """Its scores on this input, if there are any."""
        lines = self._lines_of(checkpoint)
        return next((line for line in lines if line.get("input") in self._trusted), None)

    def computed(self, checkpoint: str) -> Scores | None:
        """Its scores, if this process has computed them."""
        return self._computed.get(self.weights_of(checkpoint) or "")

    def compute(self, checkpoint: str, copy: str) -> Scores:
        """Evaluates a copy of the checkpoint, unless this process has already."""
        weights = self.note_weights(checkpoint, copy)
        if weights not in self._computed:
            scores = dict(self._evaluate(copy))
            if weights is None:
                return scores
            self._computed[weights] = scores
        return self._computed[weights]

    def last_step(self) -> int:
        """The highest that was ever scored, on any input."""
        return max((int(line["global_step"]) for line in self._lines), default=-1)

    def trust_unmarked_lines(self) -> None:
        """Takes lines that name no input to be of this one, unless it is known to have changed."""
        self.reload()
        if all(line.get("input") in (None, self._fingerprint) for line in self._lines):
            self._trusted.add(None)
        elif self._lines[-1].get("input") != self._fingerprint:
            self._warn_of_another_input()

    def check_stored_scores(self, compute: Callable[[str], Scores | None]) -> None:
        """Decides whether stored scores are of this input, re-evaluating once if need be."""
        self.reload()
        checkpoints = [*filter(None, [self.best.path]), *self.checkpoints()]
        pairs = [(each, line) for each in checkpoints for line in self._lines_of(each)[:1]]
        for checkpoint, line in sorted(pairs, key=lambda pair: self._lines.index(pair[1]))[::-1]:
            if self._fingerprint and (line.get("input") or self.stored(checkpoint)):
                continue
            if (scores := compute(checkpoint)) is None:
                continue
            if _agree(line, scores):
                self._trusted.add(line.get("input"))
                self._fingerprint = self._fingerprint or line.get("input")
                return
            break
        if self._fingerprint is None:
            self._fingerprint = uuid.uuid4().hex[:16] if self._lines else _FIRST_INPUT
        self._trusted.add(self._fingerprint)
        if pairs and self._lines[-1].get("input") != self._fingerprint:
            self._warn_of_another_input()

    def add(self, checkpoint: str, scores: Mapping[str, Any], *, is_new: bool = False) -> None:
        """Stores scores, unless they already are. `is_new` means the weights were just trained."""
        self.reload()
        step, weights = _step_of(checkpoint), self.weights_of(checkpoint)
        stored = self.stored(checkpoint)
        if stored and (stored.get("weights") or _agree(stored, scores)):
            return
        firsts = (line for line in reversed(self._lines) if not line.get("rescored"))
        first = next((line for line in firsts if line["global_step"] == step), None)
        is_kept = os.path.dirname(checkpoint) == self.best.folder
        is_again = first and not is_new and (is_kept or first.get("weights") in (None, weights))
        marks = {"weights": weights, "input": self._fingerprint, "rescored": bool(is_again)}
        self.results.add(
            {**scores, "global_step": step, **{key: mark for key, mark in marks.items() if mark}}
        )
        self.reload()

    def offer(self, checkpoint: str, staged: str, scores: Mapping[str, Any]) -> None:
        """Keeps a checkpoint, which `best.staging` has staged, if it beats the one kept."""
        before, rival = self.best.path, self._scores_of_the_kept()
        self.best.offer(staged, scores, [rival] if rival else [])
        kept, weights = self.best.path, self.weights_of(checkpoint)
        if kept and kept != before and weights and _step_of(kept) == _step_of(checkpoint):
            self._weights[kept] = weights  # A bucket need not be asked.

    def keep_the_best(self) -> bool:
        """Puts the best of all that have been scored, by anyone, in `best/`.

        Returns whether there were any scores that it had not yet ranked.
        """
        if len(self._lines) == self._lines_ranked:
            return False
        kept = self._scores_of_the_kept()
        scored = {c: line for c in self.checkpoints() if (line := self.stored(c))}
        for checkpoint in sorted(scored, key=lambda each: -self.best.merit(scored[each])):
            if kept and self.best.merit(scored[checkpoint]) <= self.best.merit(kept):
                break
            if self._promote(checkpoint, scored[checkpoint]):
                kept = scored[checkpoint]
                break
        own = [line for line in self._lines if line.get("input") in self._trusted]
        top = max(own, key=self.best.merit, default=None)
        if (
            kept
            and top
            and self.best.merit(top) > self.best.merit(kept)
            and top != self._said_to_be_gone
        ):
            self._said_to_be_gone = top
            logger.warning(
                "Step %d had the best %s, but that checkpoint has gone. Keeping step %d.",
                *(top["global_step"], self._metric, kept["global_step"]),
            )
        self._lines_ranked = len(self._lines)
        return True

    def _promote(self, checkpoint: str, scores: Line) -> bool:
        try:
            with self.best.staging(checkpoint) as staged:
                if bundle.damage_of(staged) is not None:
                    return False
                self.offer(checkpoint, staged, scores)
                return True
        except tf.errors.NotFoundError:
            if bundle.is_visible(checkpoint):
                raise
            return False

    def _scores_of_the_kept(self) -> Line | None:
        """The current best's scores on this input, computed if it was chosen on another."""
        kept = self.best.path
        if kept is None:
            return None
        if self.stored(kept) is None:
            self.reload()
        if self.stored(kept) is None and self._lines_of(kept) and bundle.damage_of(kept) is None:
            try:
                self.add(kept, self.compute(kept, kept))
            except tf.errors.NotFoundError:  # Another process has kept a better one meanwhile.
                if bundle.is_visible(kept):
                    raise
                return self._scores_of_the_kept()
        return self.stored(kept)

    def _lines_of(self, checkpoint: str) -> list[Line]:
        """The lines for its weights, or for its step if they record no weights, latest first."""
        step = _step_of(checkpoint)
        lines = [line for line in reversed(self._lines) if line["global_step"] == step]
        weights = self.weights_of(checkpoint) if lines else None
        return [line for line in lines if weights and line.get("weights") in (None, weights)]

    def _warn_of_another_input(self) -> None:
        logger.warning(
            "The scores in %s are of other data or settings, and are not compared with new ones.",
            self.results.path,
        )


def best_folder(model_dir: str, name: str | None = None) -> str:
    return os.path.join(model_dir, _with_name("best", name))


def as_stored(scores: Mapping[str, Any]) -> Scores:
    """In Python's own types, with None for NaN and infinity."""
    return dict(json.loads(json_text.dumps(scores)))


def _with_name(folder: str, name: str | None) -> str:
    return f"{folder}_{name}" if name else folder


def _step_of(checkpoint: str) -> int:
    return bundle.step_in_name(checkpoint) or 0


def _digest(checkpoint: str) -> str | None:
    index = storage.read(checkpoint + ".index")
    return None if index is None else hashlib.sha256(index).hexdigest()[:16]


def _agree(line: Line, scores: Mapping[str, Any]) -> bool:
    """Whether `line` has these scores, apart from rounding."""
    return all(
        math.isclose(value, line[key], rel_tol=1e-5)
        if isinstance(value, float) and isinstance(line.get(key), float)
        else key in line and (isinstance(value, str | list) or value == line[key])
        for key, value in as_stored(scores).items()
        if key != "global_step"
    )
