"""Parses a CSV of images and labels, as a spreadsheet or a person may have saved it."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tpu_trainer.common.errors import UsageError

_IMAGE_COLUMNS = ("imageid", "imagename", "image", "filename", "file", "imagepath", "path", "id")
_LABEL_COLUMNS = ("label", "labels", "class", "classname", "target", "category")
_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    image: str
    label: str


def parse(text: str, path: str) -> list[Row] | None:
    """The rows below the header. Returns None if no line has an image and a label column."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            header = next((row for row in reader if _columns(row)), None)
            if header is not None:
                return _rows(reader, header, path)
        except csv.Error as error:
            raise UsageError(f"{path} must be CSV; line {reader.line_num}: {error}.") from None
    return None


def _columns(row: Sequence[str]) -> tuple[int, int] | None:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
    image, label = (
        next((names.index(name) for name in known if name in names), None)
        for known in (_IMAGE_COLUMNS, _LABEL_COLUMNS)
    )
    return None if image is None or label is None else (image, label)


def _rows(reader: Any, header: Sequence[str], path: str) -> list[Row]:
    columns = _columns(header)
    assert columns is not None
    rows = []
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        if not any(cells) or _columns(cells) == columns:  # Concatenated CSVs repeat their header.
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"A row may have {len(header)} cells; line {reader.line_num} of {path} has "
                f"{len(cells)}. Put quotes around a name that holds the separator."
            )
        if reader.dialect.delimiter == "," and _is_a_cut_number(cells, header, columns[1]):
            raise UsageError(
                f"A label must be one cell; line {reader.line_num} of {path} has "
                f"{','.join(cells[columns[1] :][:2])}. Write the number with no separator."
            )
        image, label = (cells[column] if column < len(cells) else "" for column in columns)
        rows.append(Row(reader.line_num, image, label))
    return rows


def _is_a_cut_number(cells: Sequence[str], header: Sequence[str], column: int) -> bool:
    """Whether a label such as 1,000 had no quotes, and so has run into the next column."""
    has_run_over = len(cells) > len(header) or not "".join(header[column + 1 :]).strip()
    pair = "\t".join(cells[column : column + 2])
    return has_run_over and bool(re.fullmatch(r"[1-9]\d{0,2}\t\d{3}", pair))
