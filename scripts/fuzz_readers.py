"""Feed damaged files to the readers: python -m scripts.fuzz_readers [SECONDS_EACH] [SEED]

A reader may give rows, rejects or RunStopped. Anything else, or a slow file, is a finding.
"""

import io
import json
import re
import resource
import sys
import time
import traceback
import zipfile
from datetime import date
from random import Random

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.rows import reject_record
from rowpact.runtime.io.documents import DocumentSource
from rowpact.runtime.io.json_source import JsonSource
from rowpact.runtime.io.source import Split
from rowpact.runtime.io.xlsx_source import XlsxSource
from tests.support.pdfs import PICTURE, pdf
from tests.support.workbooks import workbook

MEMORY_BYTES = 3 * 2**30
SLOW_SECONDS = 5
KINDS = ("string", "integer", "number", "date", "timestamp", "boolean")
COLUMNS = [Column(kind, kind, nullable=True) for kind in KINDS]
COLUMNS.append(Column("decimal", "decimal", nullable=True, precision=9, scale=2))
NAMES = [column.name for column in COLUMNS]
CELLS = ["é", 12, 0.5, date(2026, 3, 4), "=1+1", True, "#N/A", None]
TABLE = [NAMES, *((CELLS * 2)[n : n + len(NAMES)] for n in range(len(CELLS)))]
NUMBERS = (b"0", b"-1", b"1e999", b"9" * 400, b"99999999", b"1.5", b"nan", b"1e-400", b"")
PIECES = (b"[", b"{", b'"', b"\\ud800", b"\0", b"\xff", b"<", b",", b"null", b"&#xD800;", b"\r")


def damaged(content: bytes, random: Random) -> bytes:
    for _ in range(random.choice((1, 1, 2, 5))):
        start = random.randrange(len(content) + 1)
        end, new = start + random.choice((0, 1, 8)), random.choice(PIECES)
        way = random.randrange(4)
        if way == 0 and (number := re.compile(rb"[0-9.]+").search(content, start)):
            (start, end), new = number.span(), random.choice(NUMBERS)
        elif way == 1 and (kind := re.compile(rb'(?<= t=")\w+').search(content, start)):
            (start, end), new = kind.span(), random.choice((b"n", b"s", b"e", b"d", b"b", b"str"))
        elif way == 2:
            new = content[random.randrange(len(content) + 1) :][:30]
        content = content[:start] + new + content[end:]
    return content


def damaged_part(content: bytes, random: Random) -> bytes:
    """Damage to the archive itself seldom gets past its checksums."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as before, zipfile.ZipFile(file, "w") as after:
        names = before.namelist()
        chosen = random.choice([*names, *["xl/worksheets/sheet1.xml"] * 20])
        for name in names:
            part = before.read(name)
            after.writestr(name, damaged(part, random) if name == chosen else part)
    return damaged(file.getvalue(), random) if random.random() < 0.1 else file.getvalue()


def main(seconds: float = 20, seed: float = 0) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    records = json.dumps([dict(zip(NAMES, row, strict=True)) for row in TABLE[1:]], default=str)
    document = pdf("One\ntwo", PICTURE, "Three")
    cases = [
        ("a.json", JsonSource("", array="a"), COLUMNS, f'{{"a": {records}}}'.encode(), damaged),
        ("a.xlsx", XlsxSource(""), COLUMNS, workbook([["Title"], *TABLE]), damaged_part),
        ("a.pdf", DocumentSource(""), [Column("text", "string")], document, damaged),
    ]
    findings = set()
    for name, source, columns, sample, damage in cases:
        files, end = 0, time.monotonic() + seconds
        while (started := time.monotonic()) < end:
            files += 1
            stream = io.BytesIO(damage(sample, Random(f"{seed} {files}")))
            try:
                for row in source.read(Split(name), stream, columns):
                    stored = reject_record(row, ()) if row.reject else row.values
                    json.dumps(stored, ensure_ascii=False, allow_nan=False).encode()
                assert time.monotonic() - started < SLOW_SECONDS, "slow"
            except RunStopped:
                pass
            except Exception as error:
                where = traceback.extract_tb(error.__traceback__)[-1]
                if (finding := (type(error), where.filename, where.lineno)) not in findings:
                    findings.add(finding)
                    print(f"{name}, file {files}: {traceback.format_exc(-3)}")
        print(f"{name}: {files:,} files")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
