"""Reads a robot's log as arrays, or as the columns of a CSV file."""

import csv
import io
import itertools
import math
import zipfile
from typing import BinaryIO, NamedTuple

import numpy as np

MAX_BYTES, MAX_ROWS, MAX_COLUMNS = 1 << 28, 1_000_000, 2000
_WORDS = {"true": "1", "false": "0", **dict.fromkeys(("", "na", "n/a", "null", "none"), "nan")}
_LINES_BEFORE_DATA = 100


class Table(NamedTuple):
    header: list[str] | None
    values: np.ndarray
    faults: dict[int, str]  # for a column with text in it: where, in words


def read_log(file: BinaryIO) -> dict[str, np.ndarray] | Table:
    if file.seek(0, io.SEEK_END) > MAX_BYTES:
        raise ValueError(f"it is past the limit of {MAX_BYTES >> 20} MiB for a log.")
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    if start.startswith(b"PK"):
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks past the limit of {MAX_BYTES >> 20} MiB for a log.")
        file.seek(0)
        return dict(np.load(file, allow_pickle=False))
    if start != np.lib.format.MAGIC_PREFIX:
        return _read_csv(file.read())
    if (values := np.load(file, allow_pickle=False)).ndim != 2:
        raise ValueError(f"it needs a row for each step, but has the shape {values.shape}.")
    return Table(None, values.astype(float), {})


def _read_csv(content: bytes) -> Table:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(
            "it is no .npz or .npy file, and no CSV in UTF-8. Save it as one."
        ) from None
    lines = text.splitlines()
    if len(lines) > MAX_ROWS + _LINES_BEFORE_DATA:
        raise ValueError(f"it is past the limit of {MAX_ROWS:,} rows.")
    middle = "".join(lines[len(lines) // 2 :][:9])
    delimiter = next((mark for mark in ";\t|," if mark in middle), " ")
    cells = csv.reader(
        (line.lstrip("# ") if line.startswith("#") else line for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
    )
    rows = ((line, [cell.strip() for cell in row]) for line, row in enumerate(cells, 1))
    filled = ((line, row) for line, row in rows if any(row))
    above: list[list[str]] = []
    for first in itertools.islice(filled, _LINES_BEFORE_DATA):
        if _is_data(first[1]):
            break
        above.append(first[1])
    else:
        raise ValueError("it has no rows of numbers.")
    header = _header_among(above, len(_trimmed(first[1])))
    if (width := len(header or _trimmed(first[1]))) > MAX_COLUMNS:
        raise ValueError(f"it is past the limit of {MAX_COLUMNS} columns.")
    data = [first, *((line, row) for line, row in filled if row not in above)]
    return Table(header, *_numbers(data, width))


def _header_among(rows: list[list[str]], width: int) -> list[str] | None:
    """A title is narrower than the data, and a row of units or of groups repeats itself."""
    wide = [row for row in map(_trimmed, reversed(rows)) if len(row) >= width]
    return max(wide, key=lambda row: len(set(row)), default=None)


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((i + 1 for i, cell in enumerate(row) if cell), default=0)]


def _number(cell: str) -> float | None:
    try:
        return float(
            _WORDS.get(cell.lower(), cell).replace(",", ".").replace("\N{MINUS SIGN}", "-")
        )
    except ValueError:
        return None


def _is_data(row: list[str]) -> bool:
    cells = _trimmed(row)
    return sum(bool(cell) and _number(cell) is not None for cell in cells) > len(cells) / 2


def _numbers(data: list[tuple[int, list[str]]], width: int) -> tuple[np.ndarray, dict[int, str]]:
    if len(data) > 1 and len(data[-1][1]) < width:  # as when a logger is killed
        data = data[:-1]
    values = np.full((len(data), width), math.nan)
    faults: dict[int, str] = {}
    marks: dict[str, int] = {}
    for i, (line, row) in enumerate(data):
        if len(row) < width or any(row[width:]):
            raise ValueError(f"its line {line} has {len(row)} values, and the first has {width}.")
        for column, cell in enumerate(row[:width]):
            if (number := _number(cell)) is None:
                faults.setdefault(column, f"its line {line} has {cell[:40]!r} for a number.")
            else:
                values[i, column] = number
                marks |= {mark: line for mark in ".," if mark in cell}
    if len(marks) > 1:
        raise ValueError(
            f"it has a point in a number on line {marks['.']}, and a comma in one on line "
            f"{marks[',']}. Save it without separators for thousands."
        )
    return values, faults
