"""Keeps the newest SavedModels in a folder. Exports that we did not write are left alone."""

import os
import re

from tpu_trainer.common import ownership, storage

_STANDARD = re.compile(r"saved_model\.pb|variables/variables\.(index|data-\d{5}-of-\d{5})")


def exports_in(folder: str) -> list[str]:
    """The exports in `folder`, oldest first. Each is named with a ten-digit timestamp."""
    names = (name for name in storage.names_in(folder) if re.fullmatch("[0-9]{10}", name))
    return [os.path.join(folder, name) for name in names]


def is_export(path: object) -> bool:
    if not isinstance(path, str | bytes):
        return False
    return os.fsdecode(path) in exports_in(os.path.dirname(os.fsdecode(path)) or ".")


def rotate(newest: str, keep: int) -> None:
    """Records the export `newest`, and deletes our oldest ones so that `keep` remain."""
    _record(newest, _files_of(newest))
    older = [
        export
        for export in exports_in(os.path.dirname(newest))
        if export != newest
        and ownership.has_receipt(_name_on_receipt(export))  # A copy has another name.
    ]
    for export in older[: max(0, len(older) + 1 - keep)]:
        if ownership.delete(_name_on_receipt(export)):
            ownership.delete_if_empty(export)


def adopt(export: str) -> None:
    """Writes a receipt for an export of ours that predates receipts."""
    if is_export(export) and not ownership.recorded_in(export):
        _record(export, [*filter(_STANDARD.fullmatch, _files_of(export))])


def _files_of(export: str) -> list[str]:
    return [path.removeprefix(export).lstrip("/") for path in storage.files_under(export)]


def _record(export: str, names: list[str]) -> None:
    names = sorted(names, key=lambda name: name.startswith("saved_model.pb"))
    ownership.record(_name_on_receipt(export), {name: os.path.join(export, name) for name in names})


def _name_on_receipt(export: str) -> str:
    """The receipt is inside the export: programs take every sibling folder for an export."""
    return os.path.join(export, os.path.basename(export))
