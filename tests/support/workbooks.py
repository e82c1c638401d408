"""Write small Excel workbooks."""

import io
import zipfile

from openpyxl import Workbook

SHEET = "xl/worksheets/sheet1.xml"


def workbook(rows=None, change=None, **sheets):
    """One sheet of `rows`, or several by name. `change` may alter openpyxl's workbook."""
    book = Workbook()
    book.remove(book.active)
    book.calculation.fullCalcOnLoad = None
    for name, content in (sheets or {"Data": rows}).items():
        sheet = book.create_sheet(name)
        for row in content:
            sheet.append(row)
    if change:
        change(book)
    book.save(file := io.BytesIO())
    return file.getvalue()


def edited(content, old, new, part=SHEET):
    """The workbook with some of its XML replaced, for what openpyxl cannot write."""
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as before,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as after,
    ):
        assert old in before.read(part), before.read(part)
        for name in before.namelist():
            xml = before.read(name)
            after.writestr(name, xml.replace(old, new) if name == part else xml)
    return file.getvalue()
