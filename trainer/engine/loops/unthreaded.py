"""Runs a function with intra-op parallelism turned off.

Splitting a small op across threads costs more than it saves. TensorFlow sizes the intra-op pool
once per process, and only `tf.data` can cap it for one function, so the function runs as a
dataset's `map`.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def unthreaded(function: tf.types.experimental.ConcreteFunction, device: str) -> Callable[..., Any]:
    """Wraps `function`. The dataset is built once, so arguments are passed through a variable."""
    specs = function.structured_input_signature[0]
    outputs = function.structured_outputs

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def call_with_posted(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        arguments = tf.raw_ops.OptionalGetValue(
            optional=mailbox.read_value(),
            output_types=[spec.dtype for spec in specs],
            output_shapes=[spec.shape for spec in specs],
        )
        return tuple(tf.nest.flatten(function(*arguments)))

    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1
    # Either would run the function ahead of its call.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    with tf.device(device):
        nothing = tf.raw_ops.OptionalNone()
        mailbox = tf.Variable(nothing, False, shape=tf.TensorShape(None))
        calls = iter(tf.data.Dataset.range(2**62).map(call_with_posted).with_options(options))

    def post(value: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=mailbox.handle, value=value)  # Quicker than `assign`.

    def call(*arguments: tf.Tensor) -> Any:
        post(tf.raw_ops.OptionalFromValue(components=arguments))
        try:
            return tf.nest.pack_sequence_as(outputs, calls.get_next())
        finally:  # Drop the arguments, or the session's iterators would outlive it.
            post(nothing)

    return call
