"""`install`: everything is prepared at once, and takes effect when TensorFlow is imported.

Waiting lets a program set TensorFlow's environment variables before its own import, as it did.
"""

import builtins
import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpu_trainer.bootstrap import runtime
from tpu_trainer.common import garbage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.legacy import import_hooks, libraries, modules, python_names
from tpu_trainer.legacy.dialects import Dialects

# These load TensorFlow while they are half made, and patching it needs them whole.
_NEEDED_TO_PATCH = ("keras", "tf_keras")
_OURS = "tpu_trainer"
_KERAS_VARIABLE = "TF_USE_LEGACY_KERAS"

_installed: "Installation | None" = None


def install(tensorflow: int | None = None) -> None:
    """Puts back `tf.estimator`, `tf.contrib` and the rest, and makes `tf.keras` tf-keras.

    Call it before the program's own `import tensorflow`.

    Args:
        tensorflow: 1 or 2, the TensorFlow that the program was written for. By default the
            calling file is read to find out. A notebook is taken to be for 2.
    """
    install_for(sys._getframe(1).f_globals.get("__file__"), tensorflow)  # noqa: SLF001


def install_for(program: str | None, tensorflow: int | None, uses_tf_keras: bool = True) -> None:
    """`program` is the path of its main file."""
    global _installed
    if tensorflow not in (None, 1, 2):
        raise UsageError(f"tensorflow must be 1, 2 or None; received {tensorflow!r}.")
    if _installed is None:
        _installed = Installation()
    if not _installed.is_active:
        _installed.activate(Dialects(program, tensorflow), uses_tf_keras)
    elif tensorflow is not None:
        _installed.change_dialects(Dialects(program, tensorflow))


@contextlib.contextmanager
def undoing_afterwards() -> Iterator[None]:
    """Gives TensorFlow its own defaults and Keras back, if the block was the one to install.

    The old names stay, since they take nothing away.
    """
    was_active = _installed is not None and _installed.is_active
    try:
        yield
    finally:
        if _installed is not None and not was_active:
            _installed.deactivate()


class Installation(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.is_active = False
        self._dialects = Dialects(None, 2)
        self._uses_tf_keras = False
        self._is_patched = False
        self._is_importing = False
        self._is_graph_mode = False
        self._undo = contextlib.ExitStack()
        self._import = builtins.__import__
        python_names.restore_standard_library()
        sys.meta_path[:0] = [self, modules.LegacyFinder()]
        import_hooks.install(python_names.supply_python_2_names, libraries.AFTER_IMPORT)
        builtins.__import__ = self._import_for_dialect

    def activate(self, dialects: Dialects, uses_tf_keras: bool) -> None:
        self.is_active, self._dialects, self._uses_tf_keras = True, dialects, uses_tf_keras
        self._undo.callback(
            os.environ.__setitem__, _KERAS_VARIABLE, os.getenv(_KERAS_VARIABLE, "0")
        )
        os.environ[_KERAS_VARIABLE] = "1" if uses_tf_keras else "0"
        if "tensorflow" in sys.modules:
            runtime.prepare()  # Too late for its variables, which it may warn of.
            self._patch()

    def deactivate(self) -> None:
        self._undo.close()
        self._dialects = Dialects(None, 2)
        self.is_active = self._uses_tf_keras = self._is_graph_mode = False

    def change_dialects(self, dialects: Dialects) -> None:
        self._dialects = dialects
        if self._is_patched:
            self._adopt_programs_dialect()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Finds TensorFlow as usual, and has it patched as soon as it has loaded."""
        if name != "tensorflow" or self._is_importing:
            return None
        self._is_importing = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_importing = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: types.ModuleType) -> None:
                runtime.set_variables()
                load(module)
                self._patch()
                garbage.overlook_imports()

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec

    def _patch(self) -> None:
        from tpu_trainer.common import tf_internals
        from tpu_trainer.legacy import patches

        if self._uses_tf_keras:
            tf_internals.use_tf_keras(self._undo)
        if not self._is_patched:
            python_names.restore_numpy()
            patches.patch_tensorflow(self._is_tf1)
            self._is_patched = True
        self._adopt_programs_dialect()

    def _adopt_programs_dialect(self) -> None:
        from tpu_trainer.common import tf_internals

        # Only once, since a program may go on to enable eager execution itself.
        if self._dialects.program == 1 and not self._is_graph_mode:
            self._is_graph_mode = True
            tf_internals.use_tf1_defaults(self._undo)

    def _is_tf1(self, module_globals: Mapping[str, Any]) -> bool:
        return self._is_patched and self._dialects.of_module(module_globals) == 1

    def _import_for_dialect(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> types.ModuleType:
        """Gives TensorFlow 1 to the modules written for it, and the real thing to the rest."""
        package = None if level or not globals else name.partition(".")[0]
        if globals and globals.get("__name__") == "__main__":
            python_names.supply_python_2_names(globals)
        if "tensorflow" not in sys.modules and (
            package in _NEEDED_TO_PATCH
            or (package == _OURS and _program_asks_for_our_parts(globals, name, fromlist))
        ):
            self._import("tensorflow")
        if package == "tensorflow" and globals:
            self._import("tensorflow")
            if self._is_tf1(globals):
                from tpu_trainer.legacy import tf1

                self._adopt_programs_dialect()
                python_names.supply_python_2_names(globals)
                return tf1.import_as_tf1(name, fromlist, self._import)
        return self._import(name, globals, locals, fromlist, level)


def _program_asks_for_our_parts(
    importer: Mapping[str, Any] | None, name: str, fromlist: Sequence[str] | None
) -> bool:
    """Patching needs those whole too. `install` and the version must not load TensorFlow."""
    if importer and (importer.get("__package__") or "").partition(".")[0] == _OURS:
        return False
    parts = name.split(".")[1:2] or fromlist or ()
    return any(part not in ("legacy", "__version__") for part in parts)
