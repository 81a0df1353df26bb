"""Runs a frozen backbone over a split once, and keeps what it gave for every epoch and restart."""

import functools
import io
import os
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_trainer import TPUEstimator, TPUEstimatorSpec
from tpu_trainer.checkpoints import bundle, finished_marker
from tpu_trainer.common import storage
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.specs import Hook
from tpu_trainer.input import batches, tables
from tpu_trainer.input.examples import Examples, reading_order, take
from tpu_trainer.input.fingerprints import fingerprint
from tpu_trainer.input.framing import Framing
from tpu_trainer.models import backbones, classification
from tpu_trainer.models.classification import Features, Params

FORMAT_VERSION = 2
USUAL_BYTES = 2048 * 4  # For one image.
_NOT_THE_BACKBONES = ("head/", "adam/", "global_step")


def model_fn(features: Features, mode: str, params: Params) -> TPUEstimatorSpec:
    classification.use_precision(params)
    backbone = backbones.build(params["backbone"], trainable=False)
    return TPUEstimatorSpec(mode, backbone(features["image"], training=False))


def save_backbone(trainer: TPUEstimator, frame: Framing, hooks: Sequence[Hook] = ()) -> None:
    """Writes the checkpoint of step 0, so that features are those of the run's own weights."""
    if trainer.workers.broadcast_from_chief(trainer.latest_checkpoint) is None:
        trainer.train(batches.blank_input_fn(frame.size), [*hooks, _StopAtOnce()])
        trainer.workers.broadcast_from_chief(
            lambda: finished_marker.note_started(trainer.model_dir)
        )


class _StopAtOnce(Hook):
    def after_create_session(self, session: Any, coord: tf.train.Coordinator) -> None:
        coord.request_stop()


class EmbeddingCache:
    """`estimator` runs this module's `model_fn`, on a checkpoint that has the frozen backbone."""

    def __init__(
        self,
        estimator: TPUEstimator,
        frame: Framing,
        may_write: bool,
        checkpoint: str | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._estimator = estimator
        self._frame = frame
        self._may_write = may_write

    def table(self, examples: Examples) -> tables.InMemory:
        path = os.path.join(self._estimator.model_dir, "features", f"{self._key(examples)}.npz")
        values, kept = _read(path) or self._compute(examples, path)
        chosen = take(examples, kept)
        return tables.InMemory(values, tables.row_labels(chosen), chosen, key="embedding")

    def _key(self, examples: Examples) -> str:
        params = self._estimator.params
        settings = [FORMAT_VERSION, params["backbone"], params["precision"], repr(self._frame)]
        return fingerprint(examples, [*settings, self._checksums])

    @functools.cached_property
    def _checksums(self) -> list[int]:
        """Of the backbone's weights, which its name and its path do not fix."""
        checkpoint = self._checkpoint or self._estimator.latest_checkpoint()
        assert checkpoint is not None
        with bundle.readable(checkpoint) as source:
            reader = tf.train.load_checkpoint(source)
            names = sorted(reader.get_variable_to_shape_map())
            own = (name for name in names if not name.startswith(_NOT_THE_BACKBONES))
            return [zlib.crc32(np.asarray(reader.get_tensor(name)).tobytes()) for name in own]

    def _compute(self, examples: Examples, path: str) -> tuple[Any, Any]:
        logger.info("Computing the frozen backbone's features of %s images.", f"{len(examples):,}")
        order = reading_order(examples)
        given: list[int] = []
        input_fn = batches.prediction_input_fn(take(examples, order), self._frame, given.append)
        values = np.concatenate(
            [
                *self._estimator.predict(
                    input_fn, None, None, self._checkpoint, yield_single_examples=False
                )
            ]
        )
        values, indices = values[np.argsort(order[given])], np.sort(order[given])
        if self._may_write:
            written = io.BytesIO()
            np.savez(written, values=values, kept=indices)
            storage.make_folder(os.path.dirname(path))
            storage.replace(path, written.getvalue())
        return values, indices


def _read(path: str) -> tuple[Any, Any] | None:
    try:
        with np.load(io.BytesIO(storage.read(path) or b"")) as stored:
            return stored["values"], stored["kept"]
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile):  # It is only a cache.
        return None
