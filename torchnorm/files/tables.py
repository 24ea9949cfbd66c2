"""Reads a robot's log as arrays, or as the columns of a CSV file."""

import contextlib
import csv
import functools
import io
import itertools
import math
import re
import zipfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

MAX_BYTES, MAX_ROWS, MAX_COLUMNS = 1 << 28, 1_000_000, 2000
MAX_VALUES = MAX_BYTES // 4
_WORDS = {"true": "1", "false": "0", **dict.fromkeys(("", "na", "n/a", "null", "none"), "nan")}
_LINES_BEFORE_DATA, _LONGEST_LINE, _CELLS_IN_A_BLOCK = 110, 1 << 17, 50_000
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_BLANKS = " \t\n;,|"
_TOO_MANY_ROWS = f"it is past the limit of {MAX_ROWS:,} rows, or of {MAX_VALUES:,} values."
Line = tuple[int, str]  # with its number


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
        try:
            return _read_csv(file)
        except UnicodeDecodeError:
            raise ValueError(
                "it is no .npz or .npy file, and no CSV in UTF-8. Save it as one."
            ) from None
    if (values := np.load(file, allow_pickle=False)).ndim != 2:
        raise ValueError(f"it needs a row for each step, but has the shape {values.shape}.")
    return Table(None, values.astype(float, copy=False), {})


def _read_csv(file: BinaryIO) -> Table:
    pieces = iter(functools.partial(file.read, _LONGEST_LINE), b"")
    if sum(max(piece.count(b"\n"), piece.count(b"\r")) for piece in pieces) > 2 * MAX_ROWS:
        raise ValueError(_TOO_MANY_ROWS)  # also if every other line is empty
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig")
    lines = enumerate(iter(functools.partial(text.readline, _LONGEST_LINE), ""), 1)
    filled = ((number, line) for number, line in lines if line.strip(_BLANKS))
    start = [*itertools.islice(filled, _LINES_BEFORE_DATA)]
    last = [line for _, line in start if not _is_comment(line)][-9:]
    delimiter = next((mark for mark in ";\t|," if mark in "".join(last[len(last) // 2 :])), " ")
    rows = [_cells(line.lstrip("# "), delimiter) for _, line in start]
    data = (i for i, row in enumerate(rows) if _is_data(row) and not _is_comment(start[i][1]))
    if (first := next(data, None)) is None:
        raise ValueError("it has no rows of numbers.")
    header = _header_among(
        [row for row in rows[:first] if not _is_data(row)], len(_trimmed(rows[first]))
    )
    if (width := len(header or _trimmed(rows[first]))) > MAX_COLUMNS:
        raise ValueError(f"it is past the limit of {MAX_COLUMNS} columns.")
    above = {line for _, line in start[:first]}  # which a logger may repeat
    rest = itertools.chain(start[first:], filled)
    numbers = _Numbers(delimiter, width)
    numbers.read(line for line in rest if line[1] not in above and not _is_comment(line[1]))
    return Table(header, np.concatenate(numbers.blocks), numbers.faults)


def _is_comment(line: str) -> bool:
    return line.startswith("#") and not _SPREADSHEET_ERROR.match(line)


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line.strip(" \n")], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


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


class _Numbers:
    """Reads lines in blocks: by NumPy, or cell by cell where they are not plain numbers."""

    def __init__(self, delimiter: str, width: int) -> None:
        self._delimiter, self._width = delimiter, width
        self._marks: dict[str, int] = {}  # a line with each decimal mark
        self.blocks: list[np.ndarray] = []
        self.faults: dict[int, str] = {}

    def read(self, lines: Iterator[Line]) -> None:
        size, rows = _CELLS_IN_A_BLOCK // self._width, 0
        block = [*itertools.islice(lines, size)]
        while block:
            following = [*itertools.islice(lines, size)]
            is_cut_off = not following and len(_cells(block[-1][1], self._delimiter)) < self._width
            if is_cut_off and rows + len(block) > 1:  # as when a logger is killed
                block.pop()
            if (rows := rows + len(block)) > MAX_ROWS or rows * self._width > MAX_VALUES:
                raise ValueError(_TOO_MANY_ROWS)
            self.blocks += [self._values(block)] if block else []
            block = following
        if len(self._marks) > 1:
            raise ValueError(
                f"it has a point in a number on line {self._marks['.']}, and a comma in one on "
                f"line {self._marks[',']}. Save it without separators for thousands."
            )

    def _values(self, block: list[Line]) -> np.ndarray:
        with contextlib.suppress(ValueError):
            texts = [line for _, line in block]
            values = np.loadtxt(
                texts, delimiter=self._delimiter.strip(" ") or None, comments=None, ndmin=2
            )
            if values.shape[1] == self._width:
                with_point = (number for number, line in block if "." in line)
                if first := next(with_point, None):
                    self._marks["."] = first
                return values
        values = np.full((len(block), self._width), math.nan)
        for i, (line, text) in enumerate(block):
            row = _cells(text, self._delimiter)
            if len(row) < self._width or any(row[self._width :]):
                raise ValueError(
                    f"its line {line} has {len(row)} values, and the first has {self._width}."
                )
            for column, cell in enumerate(row[: self._width]):
                if (number := _number(cell)) is None:
                    self.faults.setdefault(
                        column, f"its line {line} has {cell[:40]!r} for a number."
                    )
                else:
                    values[i, column] = number
                    self._marks |= {mark: line for mark in ".," if mark in cell}
        return values
