"""`Predictor`: a model that stays loaded, to answer one request at a time."""

import os
import threading
from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from tpu_trainer.checkpoints import bundle
from tpu_trainer.common import forks, tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.engine import convert_feeds, error_messages
from tpu_trainer.estimator.running.serving import ServingGraph, Weights


class Predictor:
    """A model that stays loaded. `Estimator.predictor` makes one.

    Call it with a batch of inputs, to get the batch's predictions as NumPy values, in the structure
    of the spec's `predictions`. The inputs are a dictionary by the names of the receiver's
    `receiver_tensors`, or just the value if it has only one. Any number of threads may call it at
    once, also during a `reload`. A `with` block closes it.

    Args:
        graph, find_latest: Internal. Do not call this constructor yourself.

    Example:
        predictor = estimator.predictor(serving_input_receiver_fn)
        print(predictor({"x": [[1.0, 2.0, 3.0, 4.0]]})["y"])
        predictor.reload()  # After more training.
    """

    def __init__(self, graph: ServingGraph, find_latest: Callable[[], str | None]) -> None:
        self._graph, self._find_latest = graph, find_latest
        self._loading = threading.Lock()
        self._weights: Weights | None = graph.load(graph.first_checkpoint, None)

    def __call__(self, inputs: Any) -> Any:
        weights, graph = self._open_weights(), self._graph.trace.graph
        with tf_internals.eager():
            feeds = convert_feeds(graph, self._graph.inputs.feeds(inputs))
            try:
                values = weights.session.compute(self._graph.fetches.tensors, feeds=feeds)
            except tf.errors.OpError as error:
                raise error_messages.explained(error, graph) from None
            return self._graph.fetches.rebuild([value.numpy() for value in values])

    @property
    def checkpoint_path(self) -> str | None:
        """The prefix of the checkpoint that answers calls. None for a Keras model's own weights."""
        return self._open_weights().checkpoint

    def reload(self, checkpoint_path: str | os.PathLike[str] | None = None) -> bool:
        """Moves to another checkpoint, without tracing or compiling again.

        The old weights answer calls until the new ones are all loaded, so both are in memory for a
        while. If loading fails, the old ones stay.

        Args:
            checkpoint_path: The checkpoint's prefix. By default the estimator's latest.

        Returns:
            Whether that is another checkpoint than the one that was loaded.
        """
        with self._loading:
            old = self._open_weights()
            checkpoint = os.fsdecode(checkpoint_path) if checkpoint_path else self._find_latest()
            if checkpoint is None:
                return False
            if checkpoint == old.checkpoint and bundle.version_of(checkpoint) == old.version:
                return False
            self._weights = self._graph.load(checkpoint, old)
            return True

    def close(self) -> None:
        """Frees the weights, once the calls in progress have returned."""
        with self._loading:
            self._weights = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_weights(self) -> Weights:
        forks.check_tensorflow_can_run()
        if (weights := self._weights) is None:
            raise UsageError("This predictor is closed. Make another with estimator.predictor.")
        return weights
