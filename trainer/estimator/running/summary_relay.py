"""Keeps a program's own summary ops, such as those of a `host_call`, from waiting for a bucket."""

import contextlib
import os
import threading
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tpu_trainer.checkpoints import Scratch
from tpu_trainer.common import batch_writer, storage, tf_internals
from tpu_trainer.estimator.graph.model_graph import ModelGraph

_OPENS_A_FILE = "CreateSummaryFileWriter"


class SummaryRelay:
    """Redirects the graph's `create_file_writer`s to a local folder, and uploads from there.

    Otherwise each flush would upload the whole file in the middle of a step.
    """

    def __init__(self, graph: ModelGraph) -> None:
        """Call within `trace.building()`."""
        self._folders: dict[str, _Folder] = {}
        if graph.replication.placement.is_remote:  # The ops cannot write to this machine's disk.
            return
        for op in tf_internals.summary_writer_initializers():
            logdir = tf.get_static_value(op.inputs[1]) if op.type == _OPENS_A_FILE else None
            if logdir is None or not storage.in_bucket(
                folder := os.fsdecode(np.asarray(logdir).item())
            ):
                continue
            if folder not in self._folders:
                self._folders[folder] = _Folder(folder)
            tf_internals.replace_input(op, 1, tf.constant(self._folders[folder].scratch.folder))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enter it within `batch_writer.flushing`, and outside the session, whose end flushes."""
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(batch_writer.BUCKET_INTERVAL_SECS):
                self._offer()

        if self._folders:
            threading.Thread(target=watch, name="summary relay", daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            self._offer()

    def _offer(self) -> None:
        for folder in self._folders.values():
            folder.uploader.add(None)


class _Folder:
    def __init__(self, folder: str) -> None:
        self.scratch = scratch = Scratch()
        sizes: dict[str, int] = {}

        def upload(_: object) -> None:
            for name in os.listdir(scratch.folder):
                size = os.path.getsize(scratch.path_for(name))
                if size != sizes.get(name):
                    storage.copy(scratch.path_for(name), os.path.join(folder, name))
                    sizes[name] = size

        self.uploader = batch_writer.BatchWriter[None](folder, upload)
