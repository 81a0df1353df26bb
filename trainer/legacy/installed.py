"""Tells an installed package's files from a program's own."""

import functools
import importlib.metadata
import os
import pathlib
import site
import sysconfig

_PYTHONS_OWN = tuple(
    folder + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


def is_installed(path: str) -> bool:
    """Whether it lies in Python's own folders, or a `dist-info` beside its package lists it.

    `pip install --target` and Bazel put packages in folders of any name.
    """
    if path.startswith((*_PYTHONS_OWN, "<")):
        return True
    file = pathlib.Path(os.path.abspath(path))
    return any(each.name in _installed_in(each.parent) for each in (file, *file.parents[:-1]))


@functools.cache
def _installed_in(folder: pathlib.Path) -> frozenset[str]:
    """The names of the packages and modules that were installed into `folder`."""
    names: set[str] = set()
    for info in folder.glob("*.dist-info"):
        record = importlib.metadata.Distribution.at(info).read_text("RECORD")
        if record is None:  # Bazel leaves it out, and gives each distribution a folder.
            return frozenset(os.listdir(folder))
        names.update(line.partition(",")[0].partition("/")[0] for line in record.splitlines())
    return frozenset(names)
