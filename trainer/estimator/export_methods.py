"""The methods with which an `Estimator` writes SavedModels."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running.saved_model import Request

Path = str | os.PathLike[str]

# The first graph's variables are the ones saved, and training's has the most.
_MODES = (ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT)


class ExportMethods:
    """Turns each method's arguments into one `Request`."""

    def _export(self, request: Request) -> bytes:
        raise NotImplementedError

    def export_saved_model(
        self,
        export_dir_base: Path | bytes,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, str] | None = None,
        as_text: bool = False,
        checkpoint_path: Path | None = None,
        experimental_mode: str = ModeKeys.PREDICT,
    ) -> bytes:
        """Writes a SavedModel for serving, with the `serve` tag.

        `model_fn` is called in `PREDICT` mode. The spec's `export_outputs` become the signatures;
        without them, its `predictions` are the `serving_default` signature.

        Args:
            export_dir_base: The folder in which to create the export, which is named with a
                timestamp.
            serving_input_receiver_fn: Takes no arguments, and returns a `ServingInputReceiver` or a
                `TensorServingInputReceiver`.
            assets_extra: Files to copy into `assets.extra/`, as a map from name there to source
                path.
            as_text: Whether to write the graph as `saved_model.pbtxt` instead of in binary.
            checkpoint_path: The prefix of the checkpoint to export. By default the latest, or else
                that of `warm_start_from`.
            experimental_mode: Another of the `ModeKeys` exports that mode's graph instead, as
                `experimental_export_all_saved_models` does.

        Returns:
            The export's path, as bytes.

        Raises:
            UsageError: If there is no checkpoint, or it lacks one of the variables.

        Example:
            def receiver_fn():
                x = tf.compat.v1.placeholder(tf.float32, [None, 4])
                return ServingInputReceiver({"x": x}, {"x": x})

            path = estimator.export_saved_model("exports", receiver_fn)
            serve = tf.saved_model.load(path.decode()).signatures["serving_default"]
        """
        receiver_fns = {experimental_mode: serving_input_receiver_fn}
        return self._export(
            _request(export_dir_base, receiver_fns, assets_extra, as_text, checkpoint_path)
        )

    def export_savedmodel(
        self,
        export_dir_base: Path | bytes,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, str] | None = None,
        as_text: bool = False,
        checkpoint_path: Path | None = None,
        strip_default_attrs: bool = False,
    ) -> bytes:
        """The older name of `export_saved_model`.

        Args:
            export_dir_base, serving_input_receiver_fn, assets_extra, as_text, checkpoint_path: As
                for `export_saved_model`.
            strip_default_attrs: Has no effect. Default attributes are always stripped.
        """
        return self.export_saved_model(
            export_dir_base, serving_input_receiver_fn, assets_extra, as_text, checkpoint_path
        )

    def experimental_export_all_saved_models(self, *args: Any, **kwargs: Any) -> bytes:
        """Writes one SavedModel with a graph for each of several modes.

        The tags are `train`, `eval` and `serve`. The first two graphs each have one signature, of
        the same name, with the `loss`, the `predictions/*` and each metric's `metrics/*/value` and
        `metrics/*/update_op`. The train op is in the collection `saved_model_train_op`. The graphs
        share the variables of the first in that order.

        Args:
            *args, **kwargs: Those of `export_saved_model`, without `experimental_mode`. The second
                is `input_receiver_fn_map`, a receiver function for each of the `ModeKeys` to
                export. For training and evaluation it returns a `SupervisedInputReceiver`.

        Returns:
            The export's path, as bytes.

        Raises:
            UsageError: If there is no checkpoint, or no mode to export.
            UnsupportedError: If a graph for training or evaluation updates Keras 3's variables.
        """
        return self._export(_request(*args, **kwargs))


def _request(
    export_dir_base: Path | bytes,
    input_receiver_fn_map: Mapping[str, Callable[[], Any] | None],
    assets_extra: Mapping[str, str] | None = None,
    as_text: bool = False,
    checkpoint_path: Path | None = None,
) -> Request:
    given = input_receiver_fn_map if isinstance(input_receiver_fn_map, Mapping) else {}
    receiver_fns = {mode: function for mode in _MODES if (function := given.get(mode))}
    if not receiver_fns or not all(map(callable, receiver_fns.values())):
        raise UsageError(
            f"An export needs a receiver function for one or more of the modes {_MODES}; received "
            f"{input_receiver_fn_map!r}."
        )
    checkpoint = os.fsdecode(checkpoint_path) if checkpoint_path else None
    folder = os.fsdecode(export_dir_base)
    return Request(folder, receiver_fns, assets_extra or {}, as_text, checkpoint)
