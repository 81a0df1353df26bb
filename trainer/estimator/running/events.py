"""Reads and writes TensorBoard event files."""

import contextlib
import itertools
import os
import socket
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1
from google.protobuf.message import DecodeError

from tpu_trainer.common import batch_writer, ownership, storage, tf_internals
from tpu_trainer.common.log import logger
from tpu_trainer.devices import joined
from tpu_trainer.estimator.running import graph_text

# In a bucket each flush uploads the whole file, so a new one is started at this size.
_MOST_BYTES_TO_UPLOAD_AGAIN = 2**22
_file_numbers = itertools.count()


def read_scalars(pattern: str) -> dict[int, dict[str, float]]:
    """The numbers in the event files that match, by step in ascending order, and then by tag."""
    found: dict[int, dict[str, float]] = {}
    for path in storage.glob(pattern):
        with contextlib.suppress(tf.errors.DataLossError):  # Its writer may be mid-record.
            for event in map(v1.Event.FromString, tf_internals.read_records(path)):
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        found.setdefault(event.step, {})[value.tag] = value.simple_value
    return dict(sorted(found.items()))


class EventWriter:
    """Writes events to one folder from a background thread, on the chief only.

    They are complete after `batch_writer.flush_all`, which ends every call of an estimator.
    """

    def __init__(self, folder: str) -> None:
        self._events = batch_writer.BatchWriter(folder, _EventFile(folder).append)
        self._graph_path = path = os.path.join(folder, "graph.pbtxt")
        self._graphs = batch_writer.BatchWriter[bytes](
            path, lambda graphs: _write_graph(path, graphs[-1])
        )
        self._has_graph = False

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

    def write_text(self, step: int, tag: str, text: str) -> None:
        summary = v1.Summary()
        entry = summary.value.add(tag=tag, tensor=tf.make_tensor_proto(os.fsencode(text)))
        entry.metadata.plugin_data.plugin_name = "text"
        self.write_serialized(step, summary.SerializeToString())

    def write_serialized(self, step: int, summary: bytes) -> None:
        if joined().is_chief:
            parsed = v1.Summary.FromString(summary)
            self._events.add(v1.Event(wall_time=time.time(), step=step, summary=parsed))

    def write_graph(self, graph: tf.Graph) -> None:
        """Writes the graph as an event and as `graph.pbtxt`. That is slow, so it is done once."""
        if not joined().is_chief or (self._has_graph and storage.exists(self._graph_path)):
            return
        self._has_graph = True
        graph_def = graph.as_graph_def()
        self._events.add(v1.Event(wall_time=time.time(), graph_def=graph_def.SerializeToString()))
        # Serialize here: another thread would hold the GIL just as long, and keep the memory in its
        # own malloc arena.
        self._graphs.add(graph_text.as_text(graph_def))


def _write_graph(path: str, text: bytes) -> None:
    if not ownership.replace(path, text):
        logger.warning("%s is not as tpu-trainer wrote it, so it stays as it is.", path)


class _EventFile:
    """Replaces TensorFlow's writer, which makes extra bucket requests at opening and each flush."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path: str | None = None
        self._uploaded = b""

    def append(self, events: Sequence[v1.Event]) -> None:
        path, uploaded = self._path, self._uploaded
        # Programs delete model_dir to start again with the same estimator.
        if path is None or len(uploaded) > _MOST_BYTES_TO_UPLOAD_AGAIN or not storage.exists(path):
            storage.make_folder(self._folder)
            origin = f"{socket.gethostname()}.{os.getpid()}.{next(_file_numbers):06d}"
            name = f"events.out.tfevents.{int(time.time())}.{origin}.v2"
            path, uploaded = os.path.join(self._folder, name), b""
            events = [v1.Event(wall_time=time.time(), file_version="brain.Event:2"), *events]
        if storage.in_bucket(path):
            uploaded += _as_records(events)
            storage.write(path, uploaded)
        else:
            self._path = None  # Nothing can be read after a record that a full disk cut short.
            with tf.io.gfile.GFile(path, "ab") as file:
                file.write(_as_records(events))
        self._path, self._uploaded = path, uploaded


def _as_records(events: Sequence[v1.Event]) -> bytes:
    """Encodes events as TFRecords in a temporary file, since `TFRecordWriter` cannot append."""
    with tempfile.NamedTemporaryFile() as file:
        with tf.io.TFRecordWriter(file.name) as writer:
            for event in events:
                writer.write(event.SerializeToString())
        return file.read()
