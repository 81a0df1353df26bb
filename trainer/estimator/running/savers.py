"""Saves and restores whatever a graph's `Saver` covers."""

import functools

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import checkpoints
from tpu_trainer.engine import Session, needed_ops


class GraphSaver:
    """Reads the list of tensors off a `Saver`'s ops, so that we can write the files ourselves."""

    def __init__(self, saver: v1.train.Saver, session: Session) -> None:
        self.saver = saver
        self._session = session
        self._names: list[bytes] = []
        self._slices: list[bytes] = []
        self._tensors: list[tf.Tensor] = []
        save = session.graph.as_graph_element(saver.saver_def.save_tensor_name)
        for op in needed_ops([save]):
            if op.type == "SaveV2":
                _, names, slices, *tensors = op.inputs
                self._names += tf.get_static_value(names).tolist()
                self._slices += tf.get_static_value(slices).tolist()
                self._tensors += tensors

    @property
    def is_standard(self) -> bool:
        """False for the oldest file format, and for a subclass that saves in its own way."""
        return bool(self._tensors) and type(self.saver).save is v1.train.Saver.save

    def snapshot(self) -> checkpoints.Snapshot:
        values = self._session.compute(self._tensors)
        return checkpoints.Snapshot(self._names, self._slices, values, self._meta_graph)

    def restore(self, checkpoint: str) -> None:
        entries = zip(self._names, self._slices, self._tensors, strict=True)
        shapes = {name.decode(): tensor.shape for name, part, tensor in entries if not part}
        if tf.io.gfile.exists(checkpoint + ".index"):
            checkpoints.check_shapes(checkpoint, shapes)
        with self._session.graph.as_default():
            self.saver.restore(self._session, checkpoint)

    @functools.cached_property
    def _meta_graph(self) -> bytes:
        with self._session.graph.as_default():
            return bytes(self.saver.export_meta_graph().SerializeToString())
