"""Runs a function with intra-op parallelism turned off.

Splitting a small op across threads costs more than it saves. TensorFlow sizes the intra-op pool
once per process, and only `tf.data` can cap it for one function, so the function runs as a
dataset's `map`.
"""

import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals


class Unthreaded:
    """Wraps `function`. The dataset is built once, so arguments are passed through a variable."""

    def __init__(self, function: tf.types.experimental.ConcreteFunction, device: str) -> None:
        specs = function.structured_input_signature[0]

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
            self._nothing = tf.raw_ops.OptionalNone()
            self._mailbox = mailbox = tf.Variable(self._nothing, False, shape=tf.TensorShape(None))
            calls = tf.data.Dataset.range(2**62).map(call_with_posted).with_options(options)
            self._next_call = tf_internals.quick_get_next(iter(calls))
        self._posted: Sequence[tf.Tensor] = ()

    def __call__(self, *arguments: tf.Tensor) -> Sequence[tf.Tensor]:
        """Returns the function's results, flattened. There must be at least one argument."""
        if not (self._posted and all(map(operator.is_, arguments, self._posted))):
            self._post(tf.raw_ops.OptionalFromValue(components=arguments))
            self._posted = arguments
        return self._next_call()

    def forget_arguments(self) -> None:
        self._posted = ()
        self._post(self._nothing)

    def _post(self, value: Any) -> None:
        # Quicker than `assign`.
        tf.raw_ops.AssignVariableOp(resource=self._mailbox.handle, value=value)
