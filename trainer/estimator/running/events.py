"""Writes what TensorBoard shows."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1
from google.protobuf.message import DecodeError

from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.log import logger
from tpu_trainer.devices.workers import joined


def read_scalars(pattern: str) -> dict[int, dict[str, float]]:
    """The numbers in the event files that match, by step in ascending order, and then by tag."""
    found: dict[int, dict[str, float]] = {}
    for path in sorted(tf.io.gfile.glob(pattern)):
        with contextlib.suppress(tf.errors.DataLossError):  # Its writer may be mid-record.
            for event in map(v1.Event.FromString, tf_internals.read_records(path)):
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        found.setdefault(event.step, {})[value.tag] = value.simple_value
    return dict(sorted(found.items()))


class EventWriter:
    """One event file in one folder, opened on first use. Only the chief's writes anything."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._writer: tf.summary.SummaryWriter | None = None
        self._has_graph = False
        self._has_failed = False

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Writes numbers, arrays and serialized summaries, each under its key."""
        summary = v1.Summary()
        for tag, value in values.items():
            if isinstance(value, bytes):
                with contextlib.suppress(DecodeError):  # A metric may be any string.
                    for index, entry in enumerate(v1.Summary.FromString(value).value):
                        entry.tag = f"{tag}/{index}"
                        summary.value.append(entry)
            elif isinstance(value, np.ndarray):
                summary.value.add(tag=tag, tensor=tf.make_tensor_proto(value))
            elif isinstance(value, int | float | np.number):
                summary.value.add(tag=tag, simple_value=float(value))
        self.write_serialized(step, summary.SerializeToString())

    def write_serialized(self, step: int, summary: bytes) -> None:
        with self._writing():
            tf.summary.experimental.write_raw_pb(summary, step)
            tf.summary.flush()

    def write_graph(self, graph: tf.Graph) -> None:
        """Writes the graph as an event and as `graph.pbtxt`, the first time only: it is slow."""
        if self._has_graph or not joined().is_chief:
            return
        self._has_graph = True
        graph_def = graph.as_graph_def()
        with self._writing():
            tf.summary.graph(graph_def)
            storage.replace(os.path.join(self._folder, "graph.pbtxt"), str(graph_def))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Lost summaries are no reason to stop training."""
        with tf_internals.eager():
            writer = self._open()
            try:
                with writer.as_default(), tf.summary.record_if(True):
                    yield
            except storage.ERRORS as error:
                if not self._has_failed:
                    logger.warning(
                        "Could not write summaries to %s: %s", self._folder, storage.reason(error)
                    )
                self._has_failed = True

    def _open(self) -> tf.summary.SummaryWriter:
        if not joined().is_chief:
            return tf.summary.create_noop_writer()
        # Programs delete model_dir to start again with the same estimator.
        if self._writer is None or not tf.io.gfile.exists(self._folder):
            self._writer = tf.summary.create_file_writer(self._folder)
        return self._writer
