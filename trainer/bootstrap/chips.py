"""Finds this machine's TPU chips on its PCI bus, which needs no driver and no network."""

import dataclasses
import pathlib
import struct

from tpu_trainer.bootstrap import options

LOCK_FILE = "/tmp/libtpu_lockfile"  # The process that has loaded libtpu holds a lock on it.

_FLOCK = struct.Struct("hhqqi4x")  # Linux's: type, whence, start, length, pid.
_GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v2/v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "TPU7x",
}


@dataclasses.dataclass(frozen=True)
class Chips:
    generation: str
    count: int

    def __str__(self) -> str:
        return f"{self.count} TPU {self.generation} {'chip' if self.count == 1 else 'chips'}"

    @property
    def need_plugin(self) -> bool:
        """Whether TensorFlow reaches them only through libtpu as a pluggable device."""
        return self.generation in ("v5e", "v5p", "v6e")

    @property
    def run_tensorflow(self) -> bool:
        return self.generation != "TPU7x"


def find() -> Chips | None:
    folder = pathlib.Path(options.current().pci_devices)
    ours = [each for each in folder.glob("*") if _read(each / "vendor") == _GOOGLE]
    # Google's network cards and disks have the same vendor.
    found = [name for each in ours if (name := _GENERATIONS.get(_read(each / "device")))]
    return Chips(found[0], len(found)) if found else None


def owner() -> int | None:
    """The other process that has the chips. It is 0 if that is in another container."""
    import fcntl  # Windows has neither it nor chips.

    try:
        with open(LOCK_FILE, "rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except OSError:
        return None
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else max(0, int(pid))


def _read(path: pathlib.Path) -> str:
    try:
        return path.read_text().strip().lower()
    except OSError:
        return ""
