"""The TPU types that can be named, with Google's published figures for their chips."""

import dataclasses
import math
import re

from tpu_trainer.common.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Chip:
    generation: str
    memory_gib: int
    teraflops: int  # In bfloat16.
    gigabytes_per_sec: int
    counted: int  # How much one chip counts in a name: v3-8 is 4 chips, and v5e-8 is 8.
    devices: int  # As TensorFlow sees them. The two cores of a v4 or v5p act as one.
    slices: str  # The topologies in which they are offered.


_PLANES = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_CUBES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16 8x16x16"
_CHIPS = {
    "v2": Chip("v2", 16, 45, 700, 2, 2, "2x2 4x4 8x8 8x16 16x16"),
    "v3": Chip("v3", 32, 123, 900, 2, 2, "2x2 4x4 4x8 8x8 8x16 16x16 16x32 32x32"),
    "v4": Chip("v4", 32, 275, 1200, 2, 1, _CUBES),
    "v5e": Chip("v5e", 16, 197, 819, 1, 1, _PLANES),
    "v5p": Chip("v5p", 95, 459, 2765, 2, 1, _CUBES),
    "v6e": Chip("v6e", 32, 918, 1638, 1, 1, _PLANES),
}
_CHIPS_PER_POD_HOST = 4


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """A TPU slice, such as v5e-8. Memory and peak figures are per core, which is per replica."""

    name: str
    chip: Chip
    topology: str

    @classmethod
    def named(cls, name: str) -> "Accelerator":
        match = re.fullmatch(r"(v[0-9a-z]+)-([0-9]{1,6})", name.lower().replace("litepod", "e"))
        chip = match and _CHIPS.get(match[1])
        if not match or not chip:
            raise UsageError(
                f"An accelerator is a generation ({', '.join(_CHIPS)}) and a size, such as v5e-8; "
                f"received {name!r}."
            )
        sizes = {_chips_in(shape) * chip.counted: shape for shape in chip.slices.split()}
        if int(match[2]) not in sizes:
            raise UsageError(
                f"A {chip.generation} comes in the sizes {', '.join(map(str, sizes))}; "
                f"received {name!r}."
            )
        return cls(f"{chip.generation}-{int(match[2])}", chip, sizes[int(match[2])])

    @property
    def cores(self) -> int:
        return _chips_in(self.topology) * self.chip.devices

    @property
    def hosts(self) -> int:
        chips = _chips_in(self.topology)
        return 1 if chips * self.chip.counted <= 8 else chips // _CHIPS_PER_POD_HOST

    @property
    def memory_bytes(self) -> int:
        return self.chip.memory_gib * 2**30 // self.chip.devices

    def least_step_secs(self, flops: float, bytes_moved: float) -> float:
        """A roofline bound on the step time, from peak FLOP/s and memory bandwidth."""
        chip = self.chip
        secs = max(flops / (chip.teraflops * 1e12), bytes_moved / (chip.gigabytes_per_sec * 1e9))
        return secs * chip.devices


def _chips_in(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))
