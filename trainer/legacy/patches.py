"""The changes made to TensorFlow itself, which every module in the process sees."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_trainer.common import log, tf_internals
from tpu_trainer.legacy import tf1, unnamed_tpu
from tpu_trainer.legacy.installed import is_installed
from tpu_trainer.legacy.modules import MissingName


def patch_tensorflow(is_tf1: Callable[[Mapping[str, Any]], bool]) -> None:
    tf.get_logger()  # Makes the handler that the next line mends.
    log.print_lines_once()
    tf_internals.restore_private_names()
    _add_estimator_and_contrib()
    unnamed_tpu.allow()
    _let_int64_lists_take_booleans()
    _mend_app_run()
    tf1.give_dimensions_to(is_tf1)


def _add_estimator_and_contrib() -> None:
    # Made by hand, because an import would also make it an attribute of `tensorflow`.
    spec = importlib.util.find_spec("tensorflow.contrib")
    assert spec is not None
    contrib = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    v1, v2 = map(
        importlib.import_module, ("tensorflow.compat.v1.estimator", "tensorflow.estimator")
    )
    # TensorFlow loads each of these packages more than once, under different names.
    for name, module in list(sys.modules.items()):
        if name.startswith("tensorflow.") and name.endswith(("compat.v1", "compat.v2")):
            module.estimator = v1 if name.endswith("v1") else v2  # type: ignore[attr-defined]
    tf.compat.v1.estimator, tf.compat.v2.estimator = v1, v2
    tf.compat.v1.contrib = contrib

    def missing(name: str) -> Any:
        # Libraries look for `contrib` to learn whether they are running on TensorFlow 1.
        caller = sys._getframe(1).f_globals.get("__file__")  # noqa: SLF001
        if name == "contrib" and not (caller and is_installed(caller)):
            return contrib
        if not name.startswith("_") and hasattr(tf.compat.v1, name):
            raise MissingName(
                f"tf.{name} is TensorFlow 1's, and this module got TensorFlow 2. Use `tpu-trainer "
                "run --tensorflow=1`, or call install(tensorflow=1) and import tensorflow again."
            )
        raise AttributeError(f"module 'tensorflow' has no attribute {name!r}")

    tf.__getattr__ = missing


def _let_int64_lists_take_booleans() -> None:
    """Protocol buffers have stopped taking a boolean for an integer."""
    initialize = tf.train.Int64List.__init__

    def initialize_with_integers(self: Any, **fields: Any) -> None:
        if isinstance(fields.get("value"), Iterator):  # It may have to be read twice.
            fields["value"] = list(fields["value"])
        try:
            initialize(self, **fields)
        except TypeError:
            if not isinstance(values := fields.get("value"), Iterable):
                raise
            self.Clear()
            initialize(
                self, value=[int(v) if isinstance(v, bool | np.bool_) else v for v in values]
            )

    tf.train.Int64List.__init__ = initialize_with_integers


def _mend_app_run() -> None:
    run = tf.compat.v1.app.run

    @functools.wraps(run)
    def run_with_command_line(main: Any = None, argv: list[Any] | None = None) -> None:
        # `argv=[FLAGS]` passes an object to main, and was never meant to discard the command line.
        if argv and not isinstance(argv[0], str):
            given, main = argv, main or sys.modules["__main__"].main
            run(lambda unparsed: main([*given, *unparsed[1:]]))
        else:
            run(main, argv)

    for name, module in list(sys.modules.items()):
        if name.startswith("tensorflow.") and name.endswith("compat.v1.app"):
            module.run = run_with_command_line  # type: ignore[attr-defined]
