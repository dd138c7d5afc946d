"""Counts and times as spreadsheets write them.

A spelling is settled for a whole column at once, since one cell often settles it for the rest.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import dateutil.parser

T = TypeVar("T")

_COUNT = re.compile(r"([1-9]\d{0,2}(?:[,.' ]\d{3}){1,2}|\d{1,9})(?:[.,]0+)?")
_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+?0?\d")
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,' ]*(?:[eE][+-]?\d{1,2})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SHORT_DATE = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})\b(.*)")
_CLOCK = re.compile(r"\d:\d\d")
# What Excel leaves of a timestamp with a fraction, when it saves the column as it shows it.
_MINUTES_ONLY = re.compile(r"\d{1,2}:\d\d[.,]\d+")
_SPREADSHEET_DAYS = (36526, 54789)  # The years 2000 to 2049.


class Cell(NamedTuple):
    line: int
    text: str


class CellError(Exception):
    def __init__(self, cell: Cell, cause: str) -> None:
        super().__init__(f"{cell.text[:60]!r} {cause}")
        self.line = cell.line


def read_counts(cells: Sequence[Cell]) -> list[int]:
    """Whole numbers, with or without thousands separators."""
    if all(cell.text.endswith((".000", ",000")) for cell in cells):
        raise CellError(cells[0], "may be in ones or in thousands. Write it without a separator.")
    counts = []
    for cell in cells:
        if match := _COUNT.fullmatch(cell.text):
            counts.append(int(re.sub(r"\D", "", match[1])))
        elif _EXPONENT.fullmatch(cell.text) and float(cell.text).is_integer():
            counts.append(int(float(cell.text)))
        else:
            raise CellError(cell, "is not a count of tokens.")
    return counts


def read_times(cells: Sequence[Cell], unit: float | None, *, comma_locale: bool) -> list[float]:
    """Seconds since the earliest cell.

    `unit` is the seconds in one unit of a numeric column, where its header names one.
    `comma_locale` says that the file may come from where the decimal mark is a comma.
    """
    if _NUMBER.fullmatch(cells[0].text) and not _SHORT_DATE.match(cells[0].text):
        mark = _decimal_mark(cells, comma_locale)
        numbers = _each(cells, lambda text: _number(text, mark), "is not a number of seconds.")
        unit = unit or _guess_unit(cells[0], numbers)
        first = min(numbers)
        return [(number - first) * unit for number in numbers]

    readings, errors = [], []
    dotted = (short := _SHORT_DATE.match(cells[0].text)) is not None and short[2] == "."
    for day_first in (True, False) if short and not dotted else (True,):
        try:
            readings.append(_offsets(cells, day_first))
        except CellError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.line)
    for cell, one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise CellError(cell, "may have the day or the month first. Write it as YYYY-MM-DD.")
    return readings[0]


def _each(cells: Sequence[Cell], parse: Callable[[str], T], cause: str) -> list[T]:
    values = []
    for cell in cells:
        try:
            values.append(parse(cell.text))
        except (ValueError, OverflowError, dateutil.parser.UnknownTimezoneWarning):
            raise CellError(cell, cause) from None
    return values


def _decimal_mark(cells: Sequence[Cell], comma_locale: bool) -> str:
    doubtful = None
    for cell in cells:
        marks = re.findall("[.,]", cell.text)
        if _GROUPED.fullmatch(cell.text):
            if marks == [","] or comma_locale:
                doubtful = doubtful or cell
        elif marks:
            repeated = marks.count(marks[-1]) > 1  # Only a thousands separator repeats.
            return {".": ",", ",": "."}[marks[-1]] if repeated else marks[-1]
    if doubtful:
        raise CellError(doubtful, "may have a fraction or thousands. Write 1234 or 1.2340.")
    return "."


def _number(text: str, mark: str) -> float:
    separators = "[,' ]" if mark == "." else "[.' ]"
    if not _NUMBER.fullmatch(text):
        raise ValueError(text)
    return float(re.sub(separators + r"(?=\d{3}(?!\d))", "", text).replace(mark, "."))


def _guess_unit(first: Cell, numbers: list[float]) -> float:
    low, high = min(numbers), max(numbers)
    if _SPREADSHEET_DAYS[0] <= low <= high <= _SPREADSHEET_DAYS[1] and high - low < len(numbers):
        raise CellError(
            first,
            "may be seconds or a spreadsheet's date. "
            "Name the column timestamp_s or timestamp_days.",
        )
    # Unix time shows its unit by its size.
    return 1e-9 if low > 1e17 else 1e-6 if low > 1e14 else 1e-3 if low > 1e11 else 1.0


def _offsets(cells: Sequence[Cell], day_first: bool) -> list[float]:
    if _MINUTES_ONLY.fullmatch(cells[0].text):
        raise CellError(cells[0], "has lost its hour. Save it as yyyy-mm-dd hh:mm:ss.000.")
    with warnings.catch_warnings():
        warnings.simplefilter("error", dateutil.parser.UnknownTimezoneWarning)
        moments = _each(
            cells,
            lambda text: _moment(text, day_first),
            "is not a time. Write it as 2024-05-31 18:15:46.68, or in seconds.",
        )
    for cell, moment in zip(cells, moments, strict=True):
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise CellError(cell, "and the first time must both have a time zone, or neither.")
    first = min(moments)
    return [(moment - first).total_seconds() for moment in moments]


def _moment(text: str, day_first: bool) -> datetime:
    if short := _SHORT_DATE.match(text):
        # dateutil would swap day and month, cell by cell, wherever that makes a date.
        day, month = (short[1], short[3]) if day_first else (short[3], short[1])
        year = short[4] if len(short[4]) == 4 else f"20{short[4]}"
        text = datetime(int(year), int(month), int(day)).date().isoformat() + short[5]
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if not _CLOCK.search(text):
            raise
        moment = dateutil.parser.parse(text, default=datetime(2000, 1, 1))
        return moment.astimezone(UTC) if moment.tzinfo else moment
