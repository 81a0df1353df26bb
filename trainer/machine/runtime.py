"""The TPU runtime: whether it is installed, and the variables that TensorFlow reads on import."""

import importlib.metadata
import importlib.util
import os
import shlex
import sys

from tpu_trainer.common.errors import UsageError
from tpu_trainer.machine import chips, kernels

# The one name that TPUClusterResolver resolves without the network.
LOCAL = "local"
# The last tensorflow-tpu, and the newest libtpu with which it imports. Its default one aborts.
TENSORFLOW_TPU, LIBTPU = "2.20.0", "0.0.21"
_PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"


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


def leave_chips_alone() -> None:
    """Chips serve one process, and TensorFlow claims them as it loads."""
    os.environ["TPU_LOAD_LIBRARY"] = "0"
    if "libtpu" in os.environ.get(_PLUGIN, ""):
        del os.environ[_PLUGIN]


def chips_to_use() -> chips.Chips | None:
    return None if os.environ.get("TPU_LOAD_LIBRARY") == "0" else chips.find()


def prepare() -> None:
    """Sets the variables, unless it is too late."""
    if "tensorflow" not in sys.modules:
        set_variables()


def set_variables() -> None:
    """Call just before TensorFlow loads. The user's own variables win."""
    kernels.set_variables()
    if not version_of("tensorflow-tpu"):
        return
    if _has_fatal_libtpu():
        raise UsageError(_libtpu_problem())
    found = chips_to_use()
    if found is None:
        # libtpu would ask the cloud's metadata server about chips that are not there.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    elif tpu_in_environment() not in (None, LOCAL):
        leave_chips_alone()  # They belong to the pod's worker on this machine.
    elif found.need_plugin and (library := _libtpu_path()):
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
        f"{pip} install 'tensorflow=={series}.*' 'tf-keras=={series}.*' && "
        f"{pip} uninstall -y tensorflow tensorflow-tpu && "
        f"{pip} install tensorflow-tpu=={TENSORFLOW_TPU} libtpu=={LIBTPU}"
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
