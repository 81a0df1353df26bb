"""A table of a traced model's weights."""

import collections

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.log import logger

_MOST_ROWS = 24


class SummaryHook(v1.train.SessionRunHook):
    """Logs the table once, however many calls it is given to."""

    def __init__(self) -> None:
        self._has_logged = False

    def begin(self) -> None:
        if not self._has_logged:
            self._has_logged = True
            logger.info("%s", summarize(v1.get_default_graph()))


def summarize(graph: tf.Graph) -> str:
    """Layers are merged by the start of their names until the table is short."""
    keys = v1.GraphKeys
    variables = graph.get_collection(keys.MODEL_VARIABLES) or graph.get_collection_ref(
        keys.TRAINABLE_VARIABLES
    )
    trainable = set(map(id, graph.get_collection(v1.GraphKeys.TRAINABLE_VARIABLES)))
    paths = [each.op.name.split("/")[:-1] or [each.op.name] for each in variables]
    groupings = [["/".join(path[:depth]) for path in paths] for depth in range(8, 0, -1)]
    groupings += [["_".join(name.split("_")[:n]) for name in groupings[-2]] for n in (1, 2)]
    groupings.sort(key=lambda names: -len(set(names)))
    short = (names for names in groupings if len(set(names)) <= _MOST_ROWS)
    counts: dict[str, collections.Counter[bool]] = collections.defaultdict(collections.Counter)
    for name, variable in zip(next(short, groupings[-1]), variables, strict=True):
        counts[name][id(variable) in trainable] += variable.shape.num_elements() or 0
    counts["Total"] = sum(counts.values(), collections.Counter())
    width = max(map(len, counts))
    lines = [f"  {name:<{width}} {n[True]:>12,} {n[False]:>12,}" for name, n in counts.items()]
    return "\n".join([f"  {'Layer':<{width}} {'Trainable':>12} {'Fixed':>12}", *lines])
