"""Calls `input_fn` for each host or worker, so that no two of them train on the same batches."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.common.log import logger
from tpu_trainer.engine import input_host, pipeline_of
from tpu_trainer.estimator.graph.context import TPUContext
from tpu_trainer.estimator.graph.replication import InputMode, Replication

DATASETS = (tf.data.Dataset, tf.compat.v1.data.Dataset)

CallInputFn = Callable[[dict[str, Any]], Any]  # Takes the entries to add to `params`.


@dataclasses.dataclass(frozen=True)
class Input:
    """What one call of `input_fn` returned."""

    source: Any
    device: str
    turns: int = 1  # How many hosts it feeds. It gives a batch for each, in turn, at every step.
    # Whether `input_fn` asked for its index, and so sharded the data itself.
    is_sharded: bool = False
    ops: Sequence[tf.Operation] = ()


def call_for_hosts(call: CallInputFn, replication: Replication) -> list[Input]:
    """The inputs of this process's replicas."""
    has_own = replication.input_mode is InputMode.OWN_INPUT
    calls = replication.placement.local_replicas if has_own else replication.input_hosts
    start, total = replication.readers.index * calls, replication.readers.count * calls
    first = _call(call, replication, start, total)
    if replication.placement.workers.count > 1 and not has_own:
        return [_for_this_worker(first, replication)]
    may_repeat = replication.input_hosts > 1 and not has_own and isinstance(first.source, DATASETS)
    if may_repeat and not first.is_sharded and not _is_random(first):
        logger.warning(
            "input_fn would give all %d hosts the same batches, so one reads for them all. To "
            'spread that work, shard its files by params["context"].current_host.',
            replication.input_hosts,
        )
        return [dataclasses.replace(first, turns=calls)]
    return [first, *(_call(call, replication, start + index, total) for index in range(1, calls))]


def _call(call: CallInputFn, replication: Replication, index: int, calls: int) -> Input:
    context, params = TPUContext(replication, (index, calls)), dict(replication.input_params)
    if replication.use_tpu:
        params["context"] = context
    is_pod = replication.input_hosts > 1
    device = input_host(index * replication.input_hosts // calls) if is_pod else "/device:CPU:0"
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    with tf.device(device):
        source = call(params)
    return Input(source, device, 1, context.was_asked, graph.get_operations()[earlier:])


def _for_this_worker(given: Input, replication: Replication) -> Input:
    """If every worker has built the same pipeline, each keeps only every nth batch."""
    workers = replication.placement.workers
    is_same = len(set(workers.gather(pipeline_of(given.ops).fingerprint))) == 1
    differs = not is_same or _is_random(given)
    if replication.input_mode is InputMode.BROADCAST:
        if differs:
            raise UnsupportedError(
                "With BROADCAST every worker must read the same batches; this input_fn shuffles "
                "with no seed, or differs between them. Give it a seed."
            )
        return given
    if differs or given.is_sharded:
        return given
    if not isinstance(given.source, DATASETS):
        raise UnsupportedError(
            f"input_fn would give all {workers.count} workers the same batches, as tensors. "
            "Return the tf.data.Dataset itself, so that it can be sharded."
        )
    logger.info("Every worker reads all of input_fn's batches, and trains on every nth one.")
    run = replication.placement.local_replicas if replication.input_mode is InputMode.IN_TURN else 1
    plain = tf.autograph.experimental.do_not_convert
    is_own = plain(lambda number, _: tf.equal(number // run % workers.count, workers.index))
    with tf.device(given.device):
        own = given.source.enumerate().filter(is_own).map(plain(lambda _, batch: batch))
    return dataclasses.replace(given, source=own)


def _is_random(given: Input) -> bool:
    return any(map(_shuffles_without_seed, given.ops))


def _shuffles_without_seed(op: tf.Operation) -> bool:
    if op.type in ("RandomShuffle", "RandomShuffleQueueV2"):
        return not (op.get_attr("seed") or op.get_attr("seed2"))
    if not op.type.startswith(("ShuffleDataset", "ShuffleAndRepeatDataset")):
        return False
    seeds = [tf.get_static_value(each) for each in op.inputs[2:4] if each.dtype == tf.int64]
    return all(seed == 0 for seed in seeds)
