"""Tells a program written for tpu_trainer from one written for Estimator, without TensorFlow."""

import os
import pathlib
import re

from tpu_trainer.legacy.dialects import files_imported_by, scan_of

_REMOVED = re.compile(r"tensorflow_estimator\b|tensorflow(\.compat\.v[12])?\.(estimator|contrib)\b")
_ONLY_IN_TF_KERAS = re.compile(
    r"tensorflow(\.compat\.v[12])?\."
    r"(layers|nn\.rnn_cell|keras\.(\w+\.)?(legacy|experimental|estimator))\b"
    r"|tensorflow\.compat\.v1\.keras\b"
)
# Keras 3's layers and optimizers have no update ops to collect.
_COLLECTS_UPDATES = re.compile(rb"\.(updates|get_updates|get_updates_for)\b")


def uses_removed_names(main_file: str) -> bool:
    """Whether the program needs `install`."""
    return any(map(_REMOVED.match, _names_used(main_file)))


def means_keras_3(main_file: str) -> bool:
    """Whether `tf.keras` should be what it is under `python`.

    It should for a program that imports `tpu_trainer`, and shows no sign of needing tf-keras.
    """
    files = files_imported_by(main_file)
    imports = {name for path in files for name in scan_of(path).other_imports}
    if "tpu_trainer" not in {name.partition(".")[0] for name in imports}:
        return False
    return not (
        os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
        or any(name.startswith(("tpu_trainer.legacy", "tf_keras", "tf_slim")) for name in imports)
        or any(_REMOVED.match(n) or _ONLY_IN_TF_KERAS.match(n) for n in _names_used(main_file))
        or any(_COLLECTS_UPDATES.search(pathlib.Path(path).read_bytes()) for path in files)
    )


def _names_used(main_file: str) -> list[str]:
    scans = map(scan_of, files_imported_by(main_file))
    return [use.name for scan in scans for use in scan.uses]
