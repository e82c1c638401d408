"""Read a worksheet. The declared columns find the sheet and its header."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import IO, Any, NamedTuple

from ..core.columns import Column, Values, fold_name
from ..core.contract import Violation
from ..core.engine import RunStopped
from ..core.rows import Place, Row, checked_row, unreadable_row
from .csv_records import Layout
from .csv_source import LINES_TO_SEARCH, CsvSource
from .source import Split, listed
from .workbook import CellError, Sheet, Workbook, number_format

DIGITS_KEPT = 15  # By a spreadsheet, of a number. Any further ones are a float's noise.
LOST_DIGITS = (
    f"is a number of over {DIGITS_KEPT} digits, of which a spreadsheet keeps only {DIGITS_KEPT}: "
    "format the cells as text, and enter them again"
)


class Table(NamedTuple):
    sheet: str
    label: str  # The file and the sheet, as messages name them.
    layout: Layout


@dataclass(frozen=True)
class XlsxSource(CsvSource):
    """A sheet's first rows are searched as CSV, so that one rule finds the header in both."""

    sheet: tuple[str, ...] = ()
    delimiter: str | None = ","

    def named_values(
        self, file: str, stream: IO[bytes], columns: Sequence[Column]
    ) -> Iterator[Values]:
        if self.header:
            given = self.from_folders(file, columns)
            for table in self._tables(Workbook(file, stream), columns, given):
                yield dict.fromkeys(table.layout.names)

    def _rows(
        self, split: Split, stream: IO[bytes], columns: Sequence[Column], given: Values
    ) -> Iterator[Row]:
        book = Workbook(split.name, stream)
        for table in self._tables(book, columns, given):
            yield from self._table_rows(book, table, columns, given)

    def _table_rows(
        self, book: Workbook, table: Table, columns: Sequence[Column], given: Values
    ) -> Iterator[Row]:
        names = table.layout.names
        if self.header:
            positions = self.find_columns(table.label, names, columns)
        else:
            positions = self._stated_positions(columns, given)
        held = [(column, positions[column.name]) for column in columns if column.name in positions]
        sheet = Sheet(book, table.sheet, max(len(names), max(positions.values(), default=0) + 1))
        above: Values = {}
        for number, cells in islice(enumerate(sheet, 1), table.layout.lines, None):
            found = {c.name: self._value(c, sheet.value(cells[n]), cells[n]) for c, n in held}
            is_blank = not any(cell_text(cell.value).strip() for cell in cells)
            if is_blank and not any(isinstance(value, Violation) for value in found.values()):
                continue
            for column, position in held:
                if found[column.name] is None and sheet.is_merged_upward(position + 1):
                    found[column.name] = above.get(column.name)
            above = found
            place = Place(table.label, 0, "row", number)
            if self.header and [cell.value or "" for cell in cells] == names:
                yield unreadable_row(columns, ",".join(names), place, "the header is repeated")
            else:
                yield checked_row(columns, given | found, place, self.spelling)

    def _tables(self, book: Workbook, columns: Sequence[Column], given: Values) -> list[Table]:
        if not (filled := self.tops(book)):
            return []
        if not self.sheet:
            chosen = self._sheet_with_columns(book.file, filled, columns, given)
            filled = {chosen: filled[chosen]}
        tables = []
        for name, top in filled.items():
            label, layout = f"{book.file}, sheet {name!r}", Layout(",", [], 0)
            if self.header:
                layout = self._find_header(label, top, columns, given)
            tables.append(Table(name, label, layout))
        return tables

    def tops(self, book: Workbook) -> dict[str, list[str]]:
        """The first rows of each sheet that might be read and is not blank."""
        return {name: top for name in self._sheets(book) if (top := _top_lines(book, name))}

    def _sheets(self, book: Workbook) -> list[str]:
        """The sheets that the source names, or else every visible one."""
        found = []
        for stated in self.sheet:
            if not (name := book.sheet_named(stated)):
                raise RunStopped(
                    f"{book.file} has no sheet {stated!r} (it has {listed(book.sheet_names)})"
                )
            found.append(name)
        return list(dict.fromkeys(found)) or book.visible_names

    def _sheet_with_columns(
        self, file: str, tops: dict[str, list[str]], columns: Sequence[Column], given: Values
    ) -> str:
        """The one sheet that has them or, so that its error can be shown, the nearest."""
        fitting = []
        for name, top in tops.items():
            with suppress(RunStopped):
                if self.header:
                    self._find_header(file, top, columns, given)
                fitting.append(name)
        if len(fitting) > 1:
            raise RunStopped(
                f"{file} has the columns on several sheets ({listed(fitting)}): name one in the "
                "source's `sheet`, or list those to read"
            )
        wanted = {fold_name(self.name_for(column)) for column in columns}

        def columns_in(name: str) -> int:
            return len(wanted & {fold_name(cell) for row in csv.reader(tops[name]) for cell in row})

        return fitting[0] if fitting else max(tops, key=columns_in)

    def _value(self, column: Column, value: Any, cell: Any) -> Any:
        """A spreadsheet chooses a cell's type itself, so a string column takes any as text."""
        if isinstance(value, CellError) and value.code in self.spelling.null_values:
            return None
        if value is None or isinstance(value, str | Violation):
            return None if value == "" else value
        if isinstance(value, bool | date | time | timedelta):
            return cell_text(value) if column.type == "string" else value
        if cell_text(value) in self.spelling.null_values:
            return None
        if column.type == "number":
            return value
        if not abs(value) < 10**DIGITS_KEPT and column.type not in ("date", "timestamp"):
            return Violation(LOST_DIGITS)
        if column.type == "string":
            return shown_number(value, cell)
        if column.type == "decimal":
            return Decimal(cell_text(value))
        if column.type == "integer" and "." in cell_text(value):
            return value  # As text, 1.234 might be taken for thousands.
        return cell_text(value)


def _top_lines(book: Workbook, name: str) -> list[str]:
    """A sheet's first rows as CSV, one line each, or none if the sheet is blank."""
    rows = iter(Sheet(book, name))
    top = [[cell_text(cell.value) for cell in cells] for cells in islice(rows, LINES_TO_SEARCH)]
    if not any(text.strip() for row in top for text in row) and not any(
        cell.value is not None for cells in rows for cell in cells
    ):
        return []
    return [_csv_line(row) for row in top]


def _csv_line(texts: list[str]) -> str:
    while texts and not texts[-1].strip():
        texts.pop()
    line = io.StringIO()
    csv.writer(line).writerow(text[:1000].replace("_x000D_", "") for text in texts)
    return re.sub("[\r\n\0]+", " ", line.getvalue().rstrip("\r\n")) + "\n"


def cell_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and math.isfinite(value):
        return f"{Decimal(f'{value + 0.0:.{DIGITS_KEPT}g}'):f}"
    return str(value).removesuffix(" 00:00:00") if isinstance(value, date) else str(value)


def shown_number(value: int | float, cell: Any) -> str:
    """The format 00000 gives a code, such as a postcode, its leading zeros back."""
    text, shape = cell_text(value), number_format(cell)
    return text.zfill(len(shape)) if text.isdigit() and not shape.strip("0") else text
