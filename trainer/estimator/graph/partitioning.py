"""`input_partition_dims`: how a TPU splits each input over the cores of a replica."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import TpuRuleError

Partitioned = tuple[tf.Tensor, tuple[int, ...]]


def partitioned_inputs(
    features: Any, labels: Any, partition_dims: Sequence[Any], cores: int
) -> list[Partitioned]:
    """Each input that is split, and into how many parts along each axis."""
    feature_dims, label_dims = (*partition_dims, None)[:2]
    pairs = [*_pairs("features", features, feature_dims), *_pairs("labels", labels, label_dims)]
    split = []
    for name, tensor, dims in pairs:
        are_counts = all(isinstance(each, int) and each > 0 for each in dims)
        if not are_counts or len(dims) != tensor.shape.rank or math.prod(dims) not in (1, cores):
            raise TpuRuleError(
                f"input_partition_dims must have a count for each axis of {name}, of shape "
                f"{tensor.shape}, and their product must be num_cores_per_replica, {cores}; "
                f"received {list(dims)}. Use None for an input that is not split."
            )
        if math.prod(dims) > 1:
            split.append((tensor, tuple(dims)))
    return split


def _pairs(name: str, inputs: Any, dims: Any) -> Iterator[tuple[str, tf.Tensor, Sequence[Any]]]:
    """A list of counts applies to every tensor below it, and a missing key means no split."""
    if inputs is None or dims is None:
        return
    if isinstance(dims, Mapping):
        keys = list(inputs) if isinstance(inputs, Mapping) else []
        if unknown := [key for key in dims if key not in keys]:
            raise TpuRuleError(
                f"input_partition_dims may name only the keys of {name}, {keys}; received "
                f"{unknown}. Remove them, or have input_fn give them."
            )
        for key, each in dims.items():
            yield from _pairs(f"{name}[{key!r}]", inputs[key], each)
    elif isinstance(inputs, list | tuple) and any(isinstance(e, list | tuple | None) for e in dims):
        for index, (tensor, each) in enumerate(zip(inputs, dims, strict=False)):
            yield from _pairs(f"{name}[{index}]", tensor, each)
    else:
        yield from ((name, each, dims) for each in tf.nest.flatten(inputs) if each is not None)
