"""The contents of one checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.checkpoints import bundle
from tpu_trainer.checkpoints.scratch import Scratch
from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The tensors of one checkpoint, held in memory until they are written."""

    names: Sequence[bytes]
    slices: Sequence[bytes]  # Where each tensor lies in a partitioned variable, else empty.
    tensors: Sequence[tf.Tensor]

    def write(self, prefix: str, meta_graph: bytes) -> Scratch | None:
        """Writes `prefix`.meta, .data-* and, last of all, the .index that makes them visible."""
        return write_tensors(prefix, self.names, self.slices, self.tensors, meta_graph)


def write_tensors(
    prefix: str,
    names: Sequence[Any],
    slices: Sequence[Any],
    tensors: Sequence[Any],
    meta_graph: bytes | None = None,
) -> Scratch | None:
    """Writes a checkpoint to a free name. For a bucket, returns the local staging folder.

    Saving straight to a bucket would upload each file under a temporary name and then copy it,
    which takes 6 requests.
    """

    def save(draft: str) -> None:
        if meta_graph is not None:
            storage.write(draft + ".meta", meta_graph)
        with tf_internals.eager(), tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=draft,
                tensor_names=list(names),
                shape_and_slices=list(slices),
                tensors=list(tensors),
            )

    if storage.in_bucket(prefix):
        scratch = Scratch()
        save(scratch.path_for(prefix))
        bundle.publish(scratch.path_for(prefix), prefix, storage.copy)
        return scratch
    with bundle.drafting(prefix) as draft:
        save(draft)
        for path in bundle.parts_of(draft):
            storage.make_durable(path)
    return None


def check_shapes(checkpoint: str, wanted: Mapping[str, tf.TensorShape]) -> None:
    """Raises on a shape mismatch. TensorFlow would silently give a variable the saved shape."""
    with bundle.readable(checkpoint) as source:
        saved = tf.compat.v1.train.NewCheckpointReader(source).get_variable_to_shape_map()
    for name, shape in wanted.items():
        if name in saved and not shape.is_compatible_with(saved[name]):
            raise UsageError(
                f"Variable {name!r} has shape {shape} in the model but {tuple(saved[name])} in "
                f"{checkpoint}. Use the model that wrote this checkpoint, or a new model_dir."
            )
