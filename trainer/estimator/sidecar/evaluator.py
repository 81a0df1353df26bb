"""The continuous evaluator: scores the checkpoints that another process writes."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.checkpoints import (
    Lease,
    bundle,
    checkpoints_of_run,
    claims_on,
    exports,
    finished_marker,
    run_file,
    state_file,
    wait_between_polls,
)
from tpu_trainer.common import json_files, storage
from tpu_trainer.common.errors import TrainerError, UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.estimator import Estimator, InputFn
from tpu_trainer.estimator.sidecar.scoreboard import Scoreboard, Scores, as_stored
from tpu_trainer.estimator.specs import Hook

_EXPORT_FORMAT_VERSION = 1


def evaluate_checkpoints(
    estimator: Estimator,
    input_fn: InputFn,
    *,
    steps: int | None = None,
    name: str | None = None,
    last_step: int | None = None,
    timeout_secs: float = 24 * 60 * 60,
    newest_only: bool = False,
    once: bool = False,
    best_metric: str = "loss",
    higher_is_better: bool = False,
    serving_input_receiver_fn: Callable[[], Any] | None = None,
    hooks: Sequence[Hook] = (),
    after_scoring: Callable[[str, dict[str, Any]], None] | None = None,
    input_fingerprint: str | None = None,
    raw_scores: bool = False,
) -> dict[str, Any]:
    """Evaluates each checkpoint that a trainer writes, in order, until training has finished.

    Run it in a second process, as a sidecar. Scores go to TensorBoard and to `results.jsonl` in
    `eval_dir`, and the best checkpoint is kept in `best/`. It may start before the trainer, and
    after a restart it skips what it has scored. It uses a TPU only if the estimator's config names
    one.

    Args:
        estimator: An estimator with the trainer's model and `model_dir`.
        input_fn, steps, name, hooks: As for `Estimator.evaluate`.
        last_step: The step at which training ends. By default it is read from `model_dir`.
        timeout_secs: How long to wait for a new checkpoint before returning.
        newest_only: Skips a checkpoint if a newer one is already there.
        once: Scores the latest checkpoint and returns, without waiting.
        best_metric: The metric that chooses the best checkpoint.
        higher_is_better: Whether the best has that metric's highest value, or its lowest.
        serving_input_receiver_fn: If given, the best checkpoint is exported to `export/best/`.
        after_scoring: Called with each checkpoint's prefix and scores. The prefix is of a copy,
            which the trainer cannot delete during the call.
        input_fingerprint: A string that changes whenever the input or the metrics do. Stored scores
            are reused only if theirs is the same. Without it, one checkpoint is scored again to
            find out.
        raw_scores: Returns NumPy values, as `evaluate` does, instead of JSON-compatible ones.

    Returns:
        The latest checkpoint's scores, computed by this call, with its name as `checkpoint`.

    Raises:
        TrainerError: If no checkpoint appears within the timeout, or all are damaged.
        UsageError: If another evaluator of this `name` is running, `best_metric` is not among the
            scores, or `once` finds no checkpoint.

    Example:
        scores = evaluate_checkpoints(estimator, input_fn, timeout_secs=3600)
    """
    estimator, model_dir = estimator.without_local_tpu(), estimator.model_dir
    wait_for_a_checkpoint(model_dir, None if once else timeout_secs)
    board = Scoreboard(
        model_dir,
        name,
        lambda checkpoint: estimator.evaluate(input_fn, steps, hooks, checkpoint, name),
        input_fingerprint,
        best_metric,
        higher_is_better,
    )
    scorer = _Scorer(model_dir, board, after_scoring)

    def keep_the_best() -> None:
        if board.keep_the_best() and serving_input_receiver_fn:
            folder = os.path.join(model_dir, "export", os.path.basename(board.best.folder))
            _export(estimator, board, folder, serving_input_receiver_fn)

    with Lease(estimator.eval_dir(name), "evaluator"):
        board.check_stored_scores(lambda checkpoint: scorer.score(checkpoint, stores=False))
        waiting_since = time.monotonic()
        while not once:
            # Read this first, so that the final checkpoint exists by the time that we list.
            final_step = finished_marker.final_step(
                model_dir, last_step or run_file.stop_step(model_dir)
            )
            keep_the_best()
            if scorer.score_next(newest_only):
                waiting_since = time.monotonic()
            elif final_step is not None and scorer.has_seen(final_step):
                break
            elif time.monotonic() - waiting_since >= timeout_secs:
                logger.warning(
                    "No new checkpoint has come to %s in %d s. Stopping.", model_dir, timeout_secs
                )
                break
            else:
                wait_between_polls(model_dir, time.monotonic() - waiting_since, timeout_secs)
        scores = scorer.score_the_latest()
        keep_the_best()
    return scores if raw_scores else as_stored(scores)


def wait_for_a_checkpoint(model_dir: str, timeout_secs: float | None) -> None:
    """Blocks until the run has a checkpoint. With a timeout of None it must have one already."""
    started = time.monotonic()
    while not any(map(bundle.is_visible, checkpoints_of_run(model_dir))):
        if timeout_secs is None:
            raise UsageError(
                f"There must be a checkpoint to evaluate; {model_dir} has none. Train first."
            )
        if time.monotonic() - started >= timeout_secs:
            raise TrainerError(
                f"No checkpoint appeared in {model_dir} within {timeout_secs} s. Check the folder, "
                "or raise the timeout."
            )
        wait_between_polls(model_dir, time.monotonic() - started, timeout_secs)


class _Scorer:
    def __init__(
        self,
        model_dir: str,
        board: Scoreboard,
        after_scoring: Callable[[str, Scores], None] | None,
    ) -> None:
        self._model_dir = model_dir
        self._board = board
        self._after_scoring = after_scoring
        self._damaged: set[str] = set()
        self._listed: list[str] = []
        self._newest_seen = -1

    def has_seen(self, step: int) -> bool:
        """Whether `step` is done. A deleted checkpoint counts, unless it may be retrained."""
        return self._newest_seen >= step or (
            self._board.last_step() >= step and not claims_on(self._model_dir)
        )

    def score_next(self, newest_only: bool) -> bool:
        """Scores one unscored checkpoint. Returns whether there was one."""
        listed, self._newest_seen = state_file.named_in_list(self._model_dir), -1
        if listed != self._listed:  # A run that was rolled back writes a step again.
            self._listed = listed
            self._board.forget_weights()
        checkpoints = self._board.checkpoints()
        for checkpoint in reversed(checkpoints) if newest_only else checkpoints:
            if not self._board.stored(checkpoint):  # A trainer that evaluates adds to the file too.
                self._board.reload()
            is_scored = bool(self._board.stored(checkpoint))
            if not is_scored and bundle.is_visible(checkpoint) and self.score(checkpoint):
                return True
            if is_scored or checkpoint in self._damaged:
                self._newest_seen = max(self._newest_seen, bundle.step_in_name(checkpoint) or 0)
            if is_scored and newest_only:
                break
        return False

    def score_the_latest(self) -> Scores:
        """Scores the checkpoint that `evaluate` would use: after a rollback, not the newest."""
        board, tried = self._board, None
        board.forget_weights()
        while (present := board.checkpoints()) != tried:
            tried = present
            # A complete checkpoint may not be in the state file yet.
            saving = [
                each for each in present[-1:] if storage.exists(bundle.marker("saving", each))
            ]
            listed = [*state_file.named_in_list(self._model_dir), *saving]
            for checkpoint in dict.fromkeys(reversed([*present, *listed])):
                if checkpoint not in present or not bundle.is_visible(checkpoint):
                    continue
                scores = board.computed(checkpoint) if board.stored(checkpoint) else None
                if scores := scores or self.score(checkpoint):
                    return {**scores, "checkpoint": os.path.basename(checkpoint)}
        raise TrainerError(
            f"No checkpoint in {self._model_dir} could be scored: every one is damaged."
        )

    def score(self, checkpoint: str, stores: bool = True) -> Scores | None:
        """Returns None if the checkpoint is damaged, or is deleted meanwhile."""
        board = self._board
        try:
            # One that is known to be damaged is not copied again at every poll.
            damage = bundle.damage_of(checkpoint) if checkpoint in self._damaged else None
            if damage is None:
                with board.best.staging(checkpoint) as staged:
                    damage = bundle.damage_of(staged)
                    if damage is None:
                        scores = board.compute(checkpoint, staged)
                        if stores and not board.stored(checkpoint):
                            self._store(checkpoint, staged, scores)
                        return scores
        except tf.errors.NotFoundError:
            if bundle.is_visible(checkpoint):
                raise
        if not bundle.is_visible(checkpoint):
            logger.warning("Skipping %s, which the trainer has deleted.", checkpoint)
        elif checkpoint not in self._damaged:
            self._damaged.add(checkpoint)
            logger.warning("Skipping %s until it is whole (%s).", checkpoint, damage)
        return None

    def _store(self, checkpoint: str, staged: str, scores: Scores) -> None:
        if self._after_scoring:
            self._after_scoring(staged, scores)
        self._board.add(checkpoint, {**scores, "checkpoint": os.path.basename(checkpoint)})
        self._board.offer(checkpoint, staged, scores)


def _export(
    estimator: Estimator, board: Scoreboard, folder: str, receiver_fn: Callable[[], Any]
) -> None:
    """Keeps one export, of the best checkpoint. `exported.json` says which that was."""
    note_path, checkpoint = os.path.join(folder, "exported.json"), board.best.path
    note = json_files.read(note_path, _EXPORT_FORMAT_VERSION, "checkpoint", "export")
    if checkpoint is None or not board.stored(checkpoint):  # It may be someone else's.
        return
    weights = board.weights_of(checkpoint)
    if note and note.get("weights") == weights and note["export"] in storage.names_in(folder):
        return
    with board.best.staging(checkpoint) as staged:  # A trainer may find a better one meanwhile.
        path = estimator.export_saved_model(folder, receiver_fn, checkpoint_path=staged)
    newest = os.path.basename(os.fsdecode(path))
    json_files.write(
        note_path,
        _EXPORT_FORMAT_VERSION,
        {"checkpoint": os.path.basename(checkpoint), "weights": weights, "export": newest},
    )
    if note:
        exports.adopt(os.path.join(folder, note["export"]))
    exports.rotate(os.fsdecode(path), keep=1)
