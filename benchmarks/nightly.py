"""Time one night against a long history and against none: python -m benchmarks.nightly

The model costs nothing. Half of the night's rows are new, and half have answers that are
spread over all of the history's files.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.beam_scale import FREE_MODEL, review
from rowpact.runtime.beam.ledger import MERGED_BYTES
from rowpact.runtime.core.identity import digest
from rowpact.runtime.io.ledger_files import encode_entries, index_path, indexed, new_file
from tests.support.project import Project
from tests.support.sinks import BY_DAY

DAY = "2027-01-01"
# `plan`, with the model that the runs had.
FREE_PLAN = """
from rowpact.cli.main import main
from rowpact.platforms.beam import models
from rowpact.platforms.stand_in import StandInModel
models.runtime_model = lambda model: StandInModel()
main(["plan"])
"""
# A child's peak memory starts from its parent's, so a small process starts what is measured.
MEASURER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run([sys.executable, "-c", sys.argv[1]], capture_output=True, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
"""


def timed(code: str, folder: Path) -> tuple[float, float]:
    """Seconds and peak gigabytes of a whole process."""
    printed = subprocess.check_output([sys.executable, "-c", MEASURER, code], cwd=folder)
    seconds, gigabytes = map(float, printed.split())
    return seconds, gigabytes


def write_history(folder: Path, line: str, numbers: range, real: list[bytes]) -> None:
    """One compacted file of other rows' answers, each like `line`, with some real ones among them."""
    lines = (
        line.replace("KEY", digest(f"key {n}"))
        .replace("INPUTS", digest(f"inputs {n}"))
        .replace("ROW", digest(f"row {n}"))
        for n in numbers
    )
    content, index = indexed(["".join(lines).encode(), *real])
    path = new_file(str(folder))
    Path(path).write_bytes(content)
    Path(index_path(path)).write_bytes(index)


def add_history(project: Project, answers: int) -> None:
    (folder,) = (project.root / "out/x_ledger").glob("?" * 32)
    real = project.entries[0]
    line = encode_entries(
        [real._replace(key="KEY", inputs="INPUTS", source_rows=("ROW",))]
    ).decode()
    each = MERGED_BYTES // (len(line) + 85)
    real_lines = [encode_entries([entry]) for entry in project.entries]
    shutil.rmtree(folder)
    folder.mkdir()
    with ProcessPoolExecutor(2) as writers:
        files = [range(start, min(start + each, answers)) for start in range(0, answers, each)]
        spread = [real_lines[index :: len(files)] for index in range(len(files))]
        list(writers.map(partial(write_history, folder, line), files, spread))


def night(project: Project, command: str, repeats: int) -> tuple[float, float]:
    """The least seconds and gigabytes of some runs, each from the same stored state."""
    project.generate()
    out, saved = project.root / "out", project.root / "saved"
    shutil.copytree(out, saved, copy_function=_linked_if_large)
    results = []
    for _ in range(repeats):
        results.append(timed(command, project.folder))
        shutil.rmtree(out)
        shutil.copytree(saved, out, copy_function=_linked_if_large)
    shutil.rmtree(saved)
    seconds, gigabytes = zip(*results, strict=True)
    return min(seconds), min(gigabytes)


def _linked_if_large(source: str, destination: str) -> None:
    """A ledger's files never change, so a copy of one may be a link."""
    if Path(source).name.startswith("answers-"):
        Path(destination).hardlink_to(source)
    else:
        shutil.copy(source, destination)


def measure(root: Path, rows: int, answers: int, repeats: int) -> dict[str, tuple[float, float]]:
    project = Project(root)
    project.spec["input"]["day"] = "date"
    project.spec["vars"] = {"day": {"type": "date", "default": DAY}}
    project.target["sink"] = BY_DAY
    project.rows(review(n) | {"day": DAY} for n in range(rows // 2))
    project.generate()
    timed(FREE_MODEL, project.folder)
    if answers:
        started = time.perf_counter()
        add_history(project, answers)
        size = sum(file.stat().st_size for file in (root / "out/x_ledger").rglob("answers-*"))
        print(
            f"{answers:,} answers, {size / 1e6:,.0f} MB, made in {time.perf_counter() - started:.0f} s"
        )
    project.rows(review(n) | {"day": DAY} for n in range(rows))
    figures = {
        "run": night(project, FREE_MODEL, repeats),
        "plan": night(project, FREE_PLAN, repeats),
    }
    project.step |= {"prompt": "Judge: {{ text }}", "on_change": "keep"}
    figures["run, keep"] = night(project, FREE_MODEL, repeats)
    figures["plan, keep"] = night(project, FREE_PLAN, repeats)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--answers", type=int, default=5_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        without, with_history = (
            measure(Path(scratch, str(answers)), arguments.rows, answers, arguments.repeats)
            for answers in (0, arguments.answers)
        )
    print(f"{'':<12}{'no history':>20}{'with history':>20}{'time':>8}{'memory':>8}")
    for name, (seconds, gigabytes) in without.items():
        longer, larger = with_history[name]
        print(
            f"{name:<12}{seconds:10.2f} s{gigabytes:5.2f} GB{longer:10.2f} s{larger:5.2f} GB"
            f"{longer / seconds:7.2f}x{larger / gigabytes:7.2f}x"
        )


if __name__ == "__main__":
    main()
