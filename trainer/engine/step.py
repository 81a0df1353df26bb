"""What one step consists of, in terms of the traced graph."""

import dataclasses

import tensorflow as tf


@dataclasses.dataclass
class Step:
    """A step runs its input on the host, the model on every replica, and then the host's part.

    With no `replica_inputs` it is unreplicated: one replica runs all of it, as a `Session` would.
    """

    global_step: tf.Variable
    replica_ops: list[tf.Operation] = dataclasses.field(default_factory=list)
    # Each of the model's placeholders, and the host's tensor to give it on each replica.
    replica_inputs: list[tuple[tf.Tensor, list[tf.Tensor]]] = dataclasses.field(
        default_factory=list
    )
    # The placeholders that a TPU splits over a replica's cores, and the parts along each axis.
    partitioned_inputs: list[tuple[tf.Tensor, tuple[int, ...]]] = dataclasses.field(
        default_factory=list
    )
    # Each of the host's placeholders, and the model's tensor to concatenate into it.
    host_inputs: list[tuple[tf.Tensor, tf.Tensor]] = dataclasses.field(default_factory=list)
    host_ops: list[tf.Operation] = dataclasses.field(default_factory=list)
    # A loop returns the values that these had in its last step.
    reports: list[tf.Tensor] = dataclasses.field(default_factory=list)
    # A boolean that ends the loop after the step in which it is true.
    stop_if: tf.Tensor | None = None
    # Tensors of the model, and the host's tensor that a hook should get when it fetches one.
    aliases: list[tuple[tf.Tensor, tf.Tensor]] = dataclasses.field(default_factory=list)
    is_training: bool = False  # A training step runs often enough to be worth optimizing further.

    @property
    def is_unreplicated(self) -> bool:
        return not self.replica_inputs
