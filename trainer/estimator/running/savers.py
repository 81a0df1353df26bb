"""Saves and restores whatever a graph's `Saver` covers."""

import functools

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints import bundle
from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.engine import CheckpointStamp, Session, needed_ops
from tpu_trainer.engine.ir.graph_reader import variables_read_by
from tpu_trainer.engine.ir.program import Ref, VariableSpec


class GraphSaver:
    """Reads the list of tensors off a `Saver`'s ops, so that we can write the files ourselves."""

    def __init__(self, saver: v1.train.Saver, session: Session) -> None:
        self.saver = saver
        self._session = session
        self._restore_cache = session.state.workspace.restore_cache
        self.names: list[bytes] = []
        self._slices: list[bytes] = []
        self._tensors: list[tf.Tensor] = []
        save = session.graph.as_graph_element(saver.saver_def.save_tensor_name)
        for op in needed_ops([save]):
            if op.type == "SaveV2":
                _, names, slices, *tensors = op.inputs
                self.names += tf.get_static_value(names).tolist()
                self._slices += tf.get_static_value(slices).tolist()
                self._tensors += tensors

    @property
    def is_standard(self) -> bool:
        """False for the oldest file format, and for a subclass that saves in its own way."""
        return bool(self._tensors) and self._has_usual("save")

    def snapshot(self) -> checkpoints.Snapshot:
        values = self._session.compute(self._tensors)
        self._restore_cache.note_snapshot()
        return checkpoints.Snapshot(self.names, self._slices, values)

    def meta_graph(self) -> bytes:
        with self._session.graph.as_default():
            return bytes(self.saver.export_meta_graph().SerializeToString())

    def note_saved(self, checkpoint: str) -> None:
        """Records where the last snapshot was written, so that the next call may skip a restore."""
        if self._variables:
            self._restore_cache.note_saved(lambda: self._stamp(checkpoint))

    def restore(self, checkpoint: str) -> None:
        state = self._session.state
        if self._variables and self._restore_cache.is_loaded(lambda: self._stamp(checkpoint)):
            with tf_internals.eager():
                state.note_written(self._variables)
            return
        entries = zip(self.names, self._slices, self._tensors, strict=True)
        shapes = {name.decode(): tensor.shape for name, part, tensor in entries if not part}
        is_bundle = bundle.is_visible(checkpoint)
        if is_bundle:
            checkpoints.check_shapes(checkpoint, shapes)
        elif self._has_usual("restore"):
            _check_is_a_prefix(checkpoint)
        is_remote = state.placement.is_remote
        # A subclass may read more than the checkpoint's own files, so it gets the real path.
        is_plain = is_bundle and self._has_usual("restore")
        with self._session.graph.as_default():
            if not (is_plain and (is_remote or storage.in_bucket(checkpoint))):
                self.saver.restore(self._session, checkpoint)
                return
            with bundle.readable(checkpoint) as source:
                if is_remote:
                    self._send_to_hosts(source)
                else:
                    self.saver.restore(self._session, source)

    def _has_usual(self, method: str) -> bool:
        """A scaffold's saver need only look like a `Saver`."""
        return getattr(type(self.saver), method, None) is getattr(v1.train.Saver, method)

    def _send_to_hosts(self, checkpoint: str) -> None:
        """Restores on remote hosts that cannot read our disk, by reading here and feeding them."""
        restore = self._session.graph.as_graph_element(self.saver.saver_def.restore_op_name)
        feeds: dict[Ref, tf.Tensor] = {}
        for op in needed_ops([restore]):
            if op.type == "RestoreV2":
                names, slices = map(tf.get_static_value, op.inputs[1:])
                with tf_internals.eager(), tf.device("CPU:0"):
                    values = tf.raw_ops.RestoreV2(
                        prefix=checkpoint,
                        tensor_names=names,
                        shape_and_slices=slices,
                        dtypes=op.get_attr("dtypes"),
                    )
                feeds.update(zip(map(Ref.of, op.outputs), values, strict=True))
        self._session.compute([], [restore], feeds)

    def _stamp(self, checkpoint: str) -> CheckpointStamp:
        variables = tuple((spec, self._session.state.home_of(spec)) for spec in self._variables)
        entries = (*self.names, *self._slices)
        return CheckpointStamp(bundle.version_of(checkpoint), entries, variables)

    @functools.cached_property
    def _variables(self) -> tuple[VariableSpec, ...]:
        """The variable behind each saved tensor. Empty if the saver does more than copy them."""
        return variables_read_by(self._tensors) if type(self.saver) is v1.train.Saver else ()


def _check_is_a_prefix(path: str) -> None:
    """Names the two usual mistakes, for which TensorFlow reports a damaged or unfit checkpoint."""
    prefix = bundle.prefix_of(path)
    if prefix and bundle.is_visible(prefix):
        remedy = f"Use {prefix!r}."
    elif storage.is_folder(path):
        remedy = "That is a folder, whose newest prefix tf.train.latest_checkpoint gives."
    else:
        return
    raise UsageError(
        f"A checkpoint's path must be the prefix of its files; received {path!r}. {remedy}"
    )
