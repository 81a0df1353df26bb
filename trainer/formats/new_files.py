"""Writes a conversion's files, only under free names and only once they have been checked."""

import contextlib
import os
import pathlib
from collections.abc import Iterator, Sequence

from tpu_trainer.checkpoints import Scratch
from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError


def check_free(folder: str, names: Sequence[str]) -> None:
    """Raises `UsageError` unless files of these names can be added to the folder."""
    places = (
        [pathlib.Path(folder), *pathlib.Path(folder).parents] if storage.is_local(folder) else []
    )
    for place in (each for each in places if os.path.lexists(each) and not each.is_dir()):
        raise UsageError(f"The destination must be a folder; {place} is not. Choose another.")
    if taken := sorted(set(names) & set(storage.names_in(folder or "."))):
        raise UsageError(
            f"A conversion overwrites nothing, and {folder or '.'} already has "
            f"{', '.join(taken)}. Choose another destination."
        )


@contextlib.contextmanager
def drafting(folder: str, names: Sequence[str]) -> Iterator[str]:
    """Gives a local folder to write `names` in. If the block succeeds, they move to `folder`.

    They appear in the order given, so the one that makes the others usable should be last.
    """
    check_free(folder, names)
    is_local = storage.is_local(folder)
    # A local draft is on the destination's own disk, so that it can be renamed.
    with contextlib.closing(Scratch(folder if is_local else None)) as scratch:
        yield scratch.folder
        check_free(folder, names)
        storage.make_folder(folder)
        transfer = storage.move if is_local else storage.copy
        for name in names:
            transfer(scratch.path_for(name), os.path.join(folder, name))
