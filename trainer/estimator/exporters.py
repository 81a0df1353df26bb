"""Policies for when `train_and_evaluate` exports a model, and which exports it keeps."""

import abc
import os
from collections.abc import Callable, Mapping
from typing import Any

from tpu_trainer.checkpoints import exports
from tpu_trainer.common.errors import UsageError, check_positive_integer
from tpu_trainer.estimator.estimator import Estimator
from tpu_trainer.estimator.graph.model_fn import parameter_names
from tpu_trainer.estimator.running.events import read_scalars

Scores = Mapping[str, Any]


class Exporter:
    """The base class of export policies. `train_and_evaluate` calls one after each evaluation."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name of its folder in `model_dir/export`."""

    @abc.abstractmethod
    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Scores,
        is_the_final_export: bool,
    ) -> Any:
        """Exports the checkpoint that was just evaluated, or declines to.

        Args:
            estimator: The estimator to export from.
            export_path: This exporter's folder.
            checkpoint_path: The prefix of the checkpoint.
            eval_result: What `evaluate` returned for it.
            is_the_final_export: Whether training has reached the `TrainSpec`'s `max_steps`.

        Returns:
            The path of the export, or None.
        """


class LatestExporter(Exporter):
    """Exports after every evaluation, and deletes its oldest exports.

    Args:
        name: The name of its folder in `model_dir/export`.
        serving_input_receiver_fn, assets_extra, as_text: As for `Estimator.export_saved_model`.
        exports_to_keep: How many to keep. None keeps all. Exports that it did not write are neither
            counted nor deleted.
    """

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, str] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        if exports_to_keep is not None:
            check_positive_integer("exports_to_keep", exports_to_keep)
        self._name = name
        self._receiver_fn = serving_input_receiver_fn
        self._options: dict[str, Any] = {"assets_extra": assets_extra, "as_text": as_text}
        self._exports_to_keep = exports_to_keep

    @property
    def name(self) -> str:
        return self._name

    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Scores,
        is_the_final_export: bool,
    ) -> bytes | None:
        if not self._wants(estimator, export_path, eval_result, is_the_final_export):
            return None
        path = estimator.export_saved_model(
            export_path, self._receiver_fn, **self._options, checkpoint_path=checkpoint_path
        )
        # A subclass of the estimator may export elsewhere, and return what it likes.
        if self._exports_to_keep and exports.is_export(path):
            exports.rotate(os.fsdecode(path), self._exports_to_keep)
        return path

    def _wants(
        self, estimator: Estimator, export_path: str, scores: Scores, is_final: bool
    ) -> bool:
        return True


class FinalExporter(LatestExporter):
    """Exports once, when training has reached `max_steps`. An early stop exports nothing.

    Args:
        name: The name of its folder in `model_dir/export`.
        serving_input_receiver_fn, assets_extra, as_text: As for `Estimator.export_saved_model`.
    """

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, str] | None = None,
        as_text: bool = False,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, None)

    def _wants(
        self, estimator: Estimator, export_path: str, scores: Scores, is_final: bool
    ) -> bool:
        return is_final


def _has_lower_loss(best_eval_result: Scores, current_eval_result: Scores) -> bool:
    return bool(current_eval_result["loss"] < best_eval_result["loss"])


class BestExporter(LatestExporter):
    """Exports whenever an evaluation is better than all before it.

    Args:
        name: The name of its folder in `model_dir/export`.
        serving_input_receiver_fn, assets_extra, as_text: As for `Estimator.export_saved_model`.
        event_file_pattern: The event files, relative to `model_dir`, from which it reads earlier
            scores after a restart. Change it if the `EvalSpec` has a `name`. None ignores earlier
            scores.
        compare_fn: Takes `best_eval_result` and `current_eval_result`, by those names, and returns
            whether the current one is better. By default a lower loss is.
        exports_to_keep: How many of its newest exports to keep. None keeps all.

    Raises:
        UsageError: If `compare_fn` has other arguments.

    Example:
        def is_more_accurate(best_eval_result, current_eval_result):
            return current_eval_result["accuracy"] > best_eval_result["accuracy"]

        exporter = BestExporter("best", receiver_fn, compare_fn=is_more_accurate)
    """

    def __init__(
        self,
        name: str = "best_exporter",
        serving_input_receiver_fn: Any = None,
        event_file_pattern: str | None = "eval/*.tfevents.*",
        compare_fn: Callable[..., bool] = _has_lower_loss,
        assets_extra: Mapping[str, str] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        if not callable(compare_fn) or parameter_names(compare_fn) != {
            "best_eval_result",
            "current_eval_result",
        }:
            raise UsageError(
                f"compare_fn must take best_eval_result and current_eval_result; "
                f"received {compare_fn!r}."
            )
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, exports_to_keep)
        self._event_file_pattern = event_file_pattern
        self._compare_fn = compare_fn
        self._best: dict[str, Scores] = {}  # By export path.
        self._best_eval_result: Scores | None = None  # Subclasses read this and `_compare_fn`.

    def _wants(
        self, estimator: Estimator, export_path: str, scores: Scores, is_final: bool
    ) -> bool:
        is_first_offer = export_path not in self._best
        if (
            is_first_offer
            and self._event_file_pattern
            and exports.exports_in(os.fsdecode(export_path))
        ):
            history = read_scalars(os.path.join(estimator.model_dir, self._event_file_pattern))
            history.pop(int(scores.get("global_step", -1)), None)
            for step, earlier in history.items():
                self._offer(export_path, {**earlier, "global_step": step})
        return self._offer(export_path, scores)

    def _offer(self, export_path: str, scores: Scores) -> bool:
        best = self._best.get(export_path)
        is_better = best is None or self._compare_fn(
            best_eval_result=best, current_eval_result=scores
        )
        if is_better:
            self._best[export_path] = self._best_eval_result = scores
        return bool(is_better)
