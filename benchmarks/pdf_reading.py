"""Time the reading of PDF documents, and count the cores used: python -m benchmarks.pdf_reading"""

import argparse
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.beam_scale import FREE_MODEL, timed
from rowpact.runtime.core.columns import Column
from rowpact.runtime.io.documents import DocumentSource, usable_cores
from rowpact.runtime.io.naming import local_files
from tests.support.pdfs import pdf
from tests.support.project import Project

WORDS = ("the", "supplier", "shall", "indemnify", "buyer", "against", "any", "loss", "or", "claim")
WORDS_A_PAGE = 500


def write_documents(folder: Path, files: int, pages: int) -> None:
    random = Random(0)
    body = [" ".join(random.choices(WORDS, k=WORDS_A_PAGE)) for _ in range(pages)]
    folder.mkdir()
    for number in range(files):
        (folder / f"{number}.pdf").write_bytes(pdf(f"Contract {number}\n{body[0]}", *body[1:]))


def reader_alone(folder: Path, threads: int) -> None:
    source = DocumentSource(str(folder), threads=threads)
    files = source.files(local_files)
    started = time.perf_counter()
    for row in source.read_all(files, partial(open, mode="rb"), [Column("text", "string")]):
        assert not row.reject, row.reject
    rate = len(files) / (time.perf_counter() - started)
    print(f"the reader alone, {threads} at once: {rate:,.0f} files/s")


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def whole_run(root: Path, files: int, pages: int) -> None:
    """With default flags, and a model that costs nothing."""
    project = Project(root)
    write_documents(root / "in", files, pages)
    project.spec["input"] = {"path": {"type": "string", "key": True}, "text": "string"}
    project.step["prompt"] = "{{ text | truncate(200) }}"
    project.target["source"] = {"type": "files", "path": "in/*.pdf"}
    project.target["sink"]["drop"] = ["text"]
    project.generate()
    before = children_seconds()
    seconds, gigabytes = timed([sys.executable, "-c", FREE_MODEL], project.folder)
    cores = (children_seconds() - before) / seconds
    assert len(project.output) == files
    print(
        f"{files:,} files of {pages} pages: {seconds:.1f} s, {files / seconds:,.0f} files/s, "
        f"{cores:.2f} of {usable_cores()} cores, {gigabytes:.2f} GB in the largest process"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=500, help="the smaller size")
    parser.add_argument("--pages", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        whole_run(Path(scratch, "small"), arguments.files, arguments.pages)
        whole_run(Path(scratch, "large"), 10 * arguments.files, arguments.pages)
        for threads in sorted({1, usable_cores()}):
            reader_alone(Path(scratch, "small/in"), threads)


if __name__ == "__main__":
    main()
