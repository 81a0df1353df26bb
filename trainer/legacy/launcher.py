"""Runs a program as `python` would, with the old names in place."""

import importlib.machinery
import os
import runpy
import sys
from collections.abc import Callable, Sequence

from tpu_trainer.common.errors import UsageError
from tpu_trainer.legacy import magics, notebook, vintage
from tpu_trainer.legacy.installer import install_for


def prepare(
    program: Sequence[str], tensorflow: int | None, keras: int | None = None
) -> Callable[[], object]:
    """`program` is what would follow `python`. Returns the function that runs it.

    `tensorflow` and `keras` are the major versions that it is for, if they are known.
    """
    if program[0] == "-m":
        _take_pythons_place(os.getcwd(), ["-m", *program[2:]])
        _install(_file_of(program[1]), tensorflow, keras)
        return lambda: runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    path = program[0]
    if not os.path.exists(path):
        raise UsageError(f"The program must exist; received {path!r}. Check the path.")
    is_folder = os.path.isdir(path)
    main_file = os.path.join(path, "__main__.py") if is_folder else path
    if not os.path.isfile(main_file):
        raise UsageError(f"A folder must have a __main__.py to be run; {path!r} has none.")
    _take_pythons_place(os.path.dirname(os.path.realpath(main_file)), list(program))
    _install(main_file, tensorflow, keras)
    return lambda: _run_as_main(os.path.abspath(main_file))


def _install(main_file: str | None, tensorflow: int | None, keras: int | None) -> None:
    if keras is None and tensorflow != 1 and main_file and vintage.means_keras_3(main_file):
        keras = 3
    install_for(main_file, tensorflow, uses_tf_keras=keras != 3)


def _take_pythons_place(first_on_path: str, argv: list[str]) -> None:
    # Python put our own folder first, unless it was told to put nothing there.
    if not sys.flags.safe_path:
        sys.path[0] = first_on_path
    sys.argv[:] = argv


def _run_as_main(path: str) -> None:
    """Unlike `runpy.run_path`, leaves the module in place for threads and `atexit`."""
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__, module.__loader__ = path, loader
    if notebook.is_notebook(path):
        module.__loader__ = None
        exec(magics.compile_notebook(path, vars(module)), vars(module))
    else:
        exec(loader.source_to_code(loader.get_data(path), path), vars(module))


def _file_of(name: str) -> str | None:
    """Finds a module without importing its packages, which may import TensorFlow."""
    folders, spec, full_name = None, None, ""
    for part in [*name.split("."), "__main__"]:
        full_name += f".{part}" if full_name else part
        if spec is not None and not folders:
            break
        candidates = (finder.find_spec(part, folders) for finder in sys.meta_path)
        spec = next(filter(None, candidates), None) if part else None
        if spec is None:
            raise UsageError(
                f"The module must be importable; {full_name!r} was not found. Check PYTHONPATH."
            )
        folders = list(spec.submodule_search_locations or ())
    return spec.origin if spec else None
