"""TPU cores and GPUs whose memory is the host's, under TensorFlow's real strategies and passes.

They show order, placement and copies. They cannot show XLA's TPU back end, PJRT, CUDA, memory or
speed. TensorFlow loads one as a plugin, so the code under test is not patched at all:

    PYTHONPATH=tests python -m simulators.devices tpu|gpu[:COUNT] COMMAND...

The TPU needs the `tensorflow-tpu` wheel, without libtpu, and the GPU the plain one.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import pathlib
import subprocess
from typing import NamedTuple

_SOURCES = pathlib.Path(__file__).parent
_BUILT = _SOURCES.parents[2] / ".tools" / "simulators"
_PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"

# "TPU" or "GPU" if this process runs under a simulator, and how many of those a host has.
KIND = os.environ.get("SIMULATED_KIND")
COUNT = int(os.environ.get("SIMULATED_DEVICES", "0"))


class Event(NamedTuple):
    secs: float
    what: str  # Such as "copy in", "copy out", "op", "execute", "executed" or "nccl".
    device: str  # Such as "TPU:0".
    detail: str


def environment(kind, count=2):
    """The variables that give a process `count` devices. It compiles the simulator if need be."""
    return {
        _PLUGIN: str(_build(kind.lower())),
        "SIMULATED_KIND": kind.upper(),
        "SIMULATED_DEVICES": str(count),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))) if kind.upper() == "GPU" else "",
        "TPU_SKIP_MDS_QUERY": "1",
        "NO_GCE_CHECK": "True",
    }


@contextlib.contextmanager
def delays(execute_ms=0, copy_ms=0):
    """How long a TPU's step takes, and a copy of 1 KiB or more to any device."""
    _library().simulator_set_delays(execute_ms, copy_ms)
    try:
        yield
    finally:
        _library().simulator_set_delays(0, 0)


@contextlib.contextmanager
def tracing():
    """Gives a list that has, once the block ends, what the devices did in it."""
    restart, events = _library().simulator_restart_trace, []
    restart.restype = ctypes.c_char_p
    restart(True)
    try:
        yield events
    finally:
        for line in restart(False).decode().splitlines():
            secs, what, device, detail = line.split("\t")
            events.append(Event(float(secs), what, device.partition("device:")[2], detail))


def _library():
    return ctypes.CDLL(os.environ[_PLUGIN])


def _build(kind):
    wheel = pathlib.Path(importlib.util.find_spec("tensorflow").origin).parent
    source = _SOURCES / f"{kind}.cc"
    headers = _SOURCES / "device.h", *sorted(_SOURCES.glob(f"{kind}_*.h"))
    inputs = (source, *headers, wheel / "__init__.py")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs) + bytes(wheel))
    library = _BUILT / f"{kind}-{digest.hexdigest()[:12]}.so"
    if not library.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        subprocess.run(
            [
                "g++", "-std=c++17", "-shared", "-fPIC", "-w", "-DNDEBUG",
                "-DEIGEN_MAX_ALIGN_BYTES=64", f"-I{wheel}/include", source, "-o", draft,
                f"-L{wheel}", f"-Wl,-rpath,{wheel}",
                "-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2",
            ],
            check=True,
        )  # fmt: skip
        draft.rename(library)
    return library
