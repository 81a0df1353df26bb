"""Says when predictions may be computed before they are requested, and stops it where not.

A program may keep `predict` open over a generator that yields its latest request. By default
`tf.data` injects a prefetch and runs `map` and `batch` ahead, so each answer would be for an
earlier request.
"""

import re

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.input_state.pipelines import pipelines_of
from tpu_trainer.engine.python_calls import has_stateful_python

# Through these a program can see that a batch was computed early, or make the input wait for it.
_TOUCH_THE_WORLD = (
    "Barrier", "DataService", "EagerPyFunc", "MapStage", "MapUnstage", "OrderedMap", "Print",
    "PyFunc", "Queue", "Reader", "Stage", "Unstage", "Write",
)  # fmt: skip
# Through these the next batch may never come, and the wait would hold back those that are done.
_SKIP_ELEMENTS = re.compile("(Filter|IgnoreErrors|Unique).*Dataset")


def may_run_ahead(graph: tf.Graph) -> bool:
    """Whether nothing could tell if steps of `graph` ran before their results were requested."""
    return all(
        hasattr(tf.raw_ops, op)
        and not op.startswith(_TOUCH_THE_WORLD)
        and not _SKIP_ELEMENTS.search(op)
        for op in tf_internals.op_types(graph)
    )


def read_only_on_demand(graph: tf.Graph) -> list[tf.Operation]:
    """Changes the iterators that call Python. Returns the initializers of any that it replaced.

    A program's own `prefetch` and `num_parallel_calls` still read ahead.
    """
    initializers = []
    for pipeline in pipelines_of(graph):
        if not has_stateful_python(pipeline.program):
            continue
        iterator = graph.get_operation_by_name(pipeline.iterator.node)
        with tf.device(iterator.device):
            if iterator.type == "OneShotIterator":
                initializers.append(_replace_one_shot(iterator))
            for op in pipeline.initializers:
                tf_internals.replace_input(op, 0, _on_demand(op.inputs[0], iterator))
    return initializers


def _replace_one_shot(iterator: tf.Operation) -> tf.Operation:
    """Swaps in an initializable iterator, since a one-shot's dataset function is immutable."""
    (dataset,) = tf.raw_ops.StatefulPartitionedCall(
        args=[], Tout=[tf.variant], f=iterator.get_attr("dataset_factory")
    )
    handle = tf.raw_ops.IteratorV2(shared_name="", container="", **_structure(iterator))
    (old,) = iterator.outputs
    for op in old.consumers():
        for index in [index for index, tensor in enumerate(op.inputs) if tensor is old]:
            tf_internals.replace_input(op, index, handle)
    return tf.raw_ops.MakeIterator(dataset=_on_demand(dataset, iterator), iterator=handle)


def _on_demand(dataset: tf.Tensor, iterator: tf.Operation) -> tf.Tensor:
    options = tf.data.Options()
    rewrites = options.experimental_optimization
    rewrites.inject_prefetch = rewrites.map_parallelization = rewrites.map_and_batch_fusion = False
    types, shapes = _structure(iterator).values()
    specs = tuple(map(tf.TensorSpec, shapes, types))
    wrapped = tf.data.experimental.from_variant(dataset, specs).with_options(options)
    return tf.data.experimental.to_variant(wrapped)


def _structure(iterator: tf.Operation) -> dict[str, list[object]]:
    shapes = [tf.TensorShape(shape) for shape in iterator.get_attr("output_shapes")]
    return {"output_types": iterator.get_attr("output_types"), "output_shapes": shapes}
