"""The TPU runtime: whether it is installed, and the variables that TensorFlow reads on import."""

import functools
import importlib.metadata
import importlib.util
import os
import shlex
import sys
from collections.abc import Sequence

from tpu_trainer.bootstrap import chips, gpus, kernels, read_cache
from tpu_trainer.common.errors import TrainerError, UsageError
from tpu_trainer.common.log import logger

# The one name that TPUClusterResolver resolves without the network.
LOCAL = "local"
# The last tensorflow-tpu, and the newest libtpu with which it imports. Its default one aborts.
TENSORFLOW_TPU, LIBTPU = "2.20.0", "0.0.21"
_PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"
# What TPU programs call the flag that names their TPU.
_TPU_FLAGS = ("tpu", "tpu_name", "tpu_address", "master")
# With any of these, the user has decided who loads libtpu.
_SHARING = ("TPU_LOAD_LIBRARY", "ALLOW_MULTIPLE_LIBTPU_LOAD", "TPU_CHIPS_PER_PROCESS_BOUNDS")

_why_chips_were_left: str | None = None
_were_variables_set = False


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def tpu_in_environment() -> str | None:
    """The TPU that Kubernetes Engine, a pod's set-up, Kaggle or Colab has named."""
    colab = os.environ.get("COLAB_TPU_ADDR")
    return (
        os.environ.get("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS")
        or os.environ.get("TPU_NAME")
        or (f"grpc://{colab}" if colab else None)
    )


def tpu_in_arguments(arguments: Sequence[str]) -> str | None:
    """The flag with which a program's command line names a remote TPU, such as `--tpu_name=pod`."""
    values = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = argument.partition("=")
        if name.startswith("-") and name.lstrip("-") in _TPU_FLAGS:
            values[name.lstrip("-")] = value if equals else following
    for name, value in values.items():
        # Some programs have a `--tpu` that is only a switch.
        is_a_name = value.lower() not in ("", "none", "true", "false", "0", "1", LOCAL)
        if is_a_name and not value.startswith("-"):
            return f"--{name}={value}"
    return None


def leave_chips_alone() -> None:
    """Chips serve one process, and TensorFlow claims them as it loads."""
    os.environ["TPU_LOAD_LIBRARY"] = "0"
    if "libtpu" in os.environ.get(_PLUGIN, ""):
        del os.environ[_PLUGIN]


def chips_to_use() -> chips.Chips | None:
    return None if os.environ.get("TPU_LOAD_LIBRARY") == "0" else chips.find()


def check_chips_are_ours() -> None:
    """Chips that we left to another process, unasked, are no reason to fall back to the CPU."""
    if _why_chips_were_left:
        raise TrainerError(_why_chips_were_left)


def prepare(may_hide_gpus: bool = True) -> None:
    """Sets the variables, unless it is too late."""
    if "tensorflow" not in sys.modules:
        set_variables(may_hide_gpus)
    elif not _were_variables_set and read_cache.SIZE_VARIABLE not in os.environ:
        _warn_of_the_read_cache()


def set_variables(may_hide_gpus: bool = True) -> None:
    """Call just before TensorFlow loads. The user's own variables win."""
    global _why_chips_were_left, _were_variables_set
    _were_variables_set = True
    kernels.set_variables()
    gpus.share(may_hide_gpus)
    if not version_of("tensorflow-tpu"):
        return
    read_cache.turn_off()
    if _has_fatal_libtpu():
        raise UsageError(_libtpu_problem())
    found = chips_to_use()
    if found is None:
        # libtpu would ask the cloud's metadata server about chips that are not there.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    elif tpu_in_environment() not in (None, LOCAL):
        leave_chips_alone()  # They belong to the pod's worker on this machine.
    elif reason := _reason_to_leave(found):
        _why_chips_were_left = reason
        leave_chips_alone()
    else:
        load_as_plugin_if_needed(found)


def load_as_plugin_if_needed(found: chips.Chips) -> None:
    if found.need_plugin and (library := _libtpu_path()):
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        os.environ.setdefault(_PLUGIN, library)


def problem_with(found: chips.Chips) -> str | None:
    """Why TensorFlow, as it is installed and was loaded, cannot use these chips."""
    if not found.run_tensorflow:
        return f"This machine has {found}, on which TensorFlow does not run. Use a v2 to v6e TPU."
    if not version_of("tensorflow-tpu") or not version_of("libtpu"):
        return (
            f"This machine has {found}, but only the tensorflow-tpu wheel, with libtpu, can use "
            f"them. Install it:\n  {install_command()}\nTo use the CPU, set TPU_LOAD_LIBRARY=0."
        )
    if _has_fatal_libtpu():
        return _libtpu_problem()
    if found.need_plugin and _PLUGIN not in os.environ:
        return (
            f"{found} need two variables set before TensorFlow loads. Import TPUEstimator before "
            f"tensorflow, or set them:\n  export NEXT_PLUGGABLE_DEVICE_USE_C_API=true "
            f"{_PLUGIN}={shlex.quote(_libtpu_path() or 'libtpu.so')}"
        )
    return None


def install_command() -> str:
    """tf-keras requires `tensorflow`, whose files the TPU's wheel overwrites; hence the swap."""
    pip, series = f"{shlex.quote(sys.executable)} -m pip", TENSORFLOW_TPU.rpartition(".")[0]
    return (
        f"{pip} install 'tensorflow=={series}.*' 'tf-keras=={series}.*' 'protobuf<7' && "
        f"{pip} uninstall -y tensorflow tensorflow-tpu && "
        f"{pip} install tensorflow-tpu=={TENSORFLOW_TPU} libtpu=={LIBTPU}"
    )


def _reason_to_leave(found: chips.Chips) -> str | None:
    if any(name in os.environ for name in _SHARING):
        return None
    if flag := tpu_in_arguments(sys.argv[1:]):
        return (
            f"This machine's {found} were left to a pod's worker, since the program has {flag}, "
            "but its RunConfig names no TPU. Pass that one as `cluster`, or set "
            "TPU_LOAD_LIBRARY=1 to use these chips."
        )
    if (pid := chips.owner()) is not None:
        return (
            f"This machine's TPU is already in use by {f'process {pid}' if pid else 'a container'}"
            ", and serves one process at a time. Stop that one; if it is a pod's worker, name the "
            "pod with --tpu or TPU_NAME. To use the CPU, set TPU_LOAD_LIBRARY=0."
        )
    return None


@functools.cache
def _warn_of_the_read_cache() -> None:
    if version_of("tensorflow-tpu"):
        logger.warning(
            "TensorFlow was imported before tpu_trainer, so up to 160 GiB of what it reads from "
            "gs:// stays in memory. Import tpu_trainer's API first, or export %s=0 %s=%d.",
            read_cache.SIZE_VARIABLE,
            read_cache.BLOCK_VARIABLE,
            read_cache.BLOCK_MB,
        )


def _has_fatal_libtpu() -> bool:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:3] if part.isdigit()]

    return numbers(version_of("libtpu") or "0") > numbers(LIBTPU)


def _libtpu_problem() -> str:
    return (
        f"tensorflow-tpu needs libtpu {LIBTPU} or older, or it may abort as it loads; this "
        f"environment has {version_of('libtpu')}. Run:\n"
        f"  {shlex.quote(sys.executable)} -m pip install libtpu=={LIBTPU}"
    )


def _libtpu_path() -> str | None:
    spec = importlib.util.find_spec("libtpu")
    folders = (spec and spec.submodule_search_locations) or ()
    paths = (os.path.join(folder, "libtpu.so") for folder in folders)
    return next(filter(os.path.exists, paths), None)
