"""Where a TPU's cores are, and which of them make up each replica."""

import math
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tpu_trainer.common.errors import UsageError

Topology: TypeAlias = tf.tpu.experimental.Topology
DeviceAssignment: TypeAlias = tf.tpu.experimental.DeviceAssignment

_X, _Y, _Z, _CORE = range(4)  # A topology's axes.


def plausible(cores: int, hosts: int) -> Topology:
    """A grid like a v3's, with two cores on a chip, for devices that have no topology."""
    per_chip = 1 if cores % 2 else 2  # Mesh TensorFlow cannot lay a mesh out on chips of one.
    chips = cores // per_chip
    width = max(n for n in range(1, math.isqrt(chips) + 1) if chips % n == 0)
    shape = [width, chips // width, 1, per_chip]
    places = [(x, y, 0, c) for y in range(shape[_Y]) for x in range(width) for c in range(per_chip)]
    return Topology(mesh_shape=shape, device_coordinates=np.reshape(places, (hosts, -1, 4)))


def assign(topology: Topology, cores_per_replica: int) -> DeviceAssignment:
    """Uses every core. A replica gets neighbouring ones, and replicas are in order of host."""
    coordinates = topology.device_coordinates.reshape(-1, 4)
    tile = _tile(list(topology.mesh_shape), cores_per_replica)
    replicas: dict[tuple[int, ...], list[np.ndarray]] = {}
    for place in coordinates:
        replicas.setdefault(tuple(place // tile), []).append(place)
    return DeviceAssignment(topology, list(replicas.values()))


def _tile(mesh_shape: list[int], cores: int) -> list[int]:
    """The shape of a replica: a chip's own cores first, and then as square as it can be."""
    tile = [1] * len(mesh_shape)
    while math.prod(tile) < cores:
        axes = [a for a in (_CORE, _X, _Y, _Z) if mesh_shape[a] % (2 * tile[a]) == 0]
        if not axes:
            raise UsageError(
                f"num_cores_per_replica must divide the TPU's {math.prod(mesh_shape)} cores; "
                f"received {cores}. Lower it."
            )
        tile[min(axes, key=tile.__getitem__)] *= 2
    return tile
