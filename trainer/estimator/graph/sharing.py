"""Calls `input_fn` for each host, so that no two hosts train on the same batches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_trainer.common.log import logger
from tpu_trainer.engine import input_host
from tpu_trainer.estimator.graph.context import TPUContext
from tpu_trainer.estimator.graph.layout import Feeding, Layout

DATASETS = (tf.data.Dataset, tf.compat.v1.data.Dataset)

CallInputFn = Callable[[dict[str, Any]], Any]  # Takes the entries to add to `params`.


@dataclasses.dataclass(frozen=True)
class Input:
    """What one call of `input_fn` returned."""

    source: Any
    device: str
    turns: int = 1  # How many hosts' batches it gives, one after the other, at each step.


def call_for_hosts(call: CallInputFn, layout: Layout) -> list[Input]:
    calls = layout.replicas if layout.feeding is Feeding.OWN_INPUT else layout.input_hosts
    first, is_own_share = _call(call, layout, 0, calls)
    if layout.input_hosts > 1 and layout.feeding is not Feeding.OWN_INPUT and not is_own_share:
        logger.warning(
            "input_fn would give all %d hosts the same batches, so one reads for them all. To "
            'spread that work, shard its files by params["context"].current_host.',
            layout.input_hosts,
        )
        return [dataclasses.replace(first, turns=calls)]
    return [first, *(_call(call, layout, index, calls)[0] for index in range(1, calls))]


def _call(call: CallInputFn, layout: Layout, index: int, calls: int) -> tuple[Input, bool]:
    """Also returns whether other calls can be trusted to give other batches."""
    context, params = TPUContext(layout, (index, calls)), dict(layout.input_params)
    if layout.use_tpu:
        params["context"] = context
    if layout.input_hosts == 1:
        return Input(call(params), "/device:CPU:0"), True
    device = input_host(index * layout.input_hosts // calls)
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    with tf.device(device):
        source = call(params)
    is_random = any(map(_shuffles_without_seed, graph.get_operations()[earlier:]))
    return Input(source, device), context.was_asked or is_random or not isinstance(source, DATASETS)


def _shuffles_without_seed(op: tf.Operation) -> bool:
    if not op.type.startswith(("ShuffleDataset", "ShuffleAndRepeatDataset")):
        return False
    seeds = [tf.get_static_value(each) for each in op.inputs[2:4] if each.dtype == tf.int64]
    return all(seed == 0 for seed in seeds)
