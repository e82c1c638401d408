"""Time one night's merge into a Delta table that holds years: python -m benchmarks.merge_scale"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.beam_scale import FREE_MODEL, review, timed
from tests.support.project import Project

ROWS_A_FILE = 250_000


def add_history(table: Path, rows: int) -> None:
    """Rows with the even keys below twice their number."""
    import pyarrow as pa
    from deltalake import write_deltalake

    for start in range(0, rows, ROWS_A_FILE):
        keys = range(2 * start, 2 * min(rows, start + ROWS_A_FILE), 2)
        records = [review(key) | {"reply": f"A reply to {key}"} for key in keys]
        write_deltalake(table, pa.Table.from_pylist(records), mode="append")


def night(folder: Path, name: str, history: int, keys: range) -> None:
    project = Project(folder / name)
    project.target["sink"] = {"type": "delta", "path": "out/x", "mode": "merge"}
    project.generate()
    command = [sys.executable, "-c", FREE_MODEL]
    project.rows([review(-1)])
    timed(command, project.folder)
    # In another process, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(add_history, project.root / "out/x", history).result()
    project.rows(map(review, keys))
    seconds, gigabytes = timed(command, project.folder)
    print(f"{name:<24}{history:>12,} rows before{seconds:>8.1f} s{gigabytes:>7.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--history", type=int, default=5_000_000)
    arguments = parser.parse_args()
    rows, history = arguments.rows, arguments.history
    end, gap = 2 * history, 2 * (history // rows)
    with tempfile.TemporaryDirectory() as scratch:
        night(Path(scratch), "no history", 0, range(rows))
        night(Path(scratch), "keys that grow", history, range(end, end + rows))
        night(Path(scratch), "new keys all over", history, range(1, end, gap))
        night(Path(scratch), "the last night again", history, range(end - 2 * rows, end, 2))
        night(Path(scratch), "changed rows all over", history, range(0, end, gap))


if __name__ == "__main__":
    main()
