"""What the file formats share."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from ..core.columns import Column, fold_name
from ..core.engine import RunStopped
from ..core.rows import Row
from ..core.spellings import Spelling

SPLIT_BYTES = 32 * 2**20
MAX_ROW_CHARACTERS = 64 * 2**20


Opener = Callable[[str], AbstractContextManager[IO[bytes]]]


class Split(NamedTuple):
    """A part of a file that one worker reads. Its format says what `start` and `end` count."""

    name: str
    start: int = 0
    end: int | None = None


@dataclass(frozen=True)
class FileSource:
    path: str
    columns: Mapping[str, str] = field(default_factory=dict)  # The file's names, where they differ.
    spelling: Spelling = field(default_factory=Spelling)
    encoding: str = "utf-8"

    def splits(self, name: str, size: int, open_file: Opener) -> Iterable[Split]:
        return [Split(name)]

    def read(self, split: Split, stream: IO[bytes], columns: Sequence[Column]) -> Iterator[Row]:
        try:
            yield from self._rows(split, stream, columns)
        except UnicodeError:
            raise RunStopped(
                f"{split.name} is not {self.encoding} text: state the source's `encoding`, "
                "such as cp1252 or utf-16. If it is gzip, end its name with .gz"
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise RunStopped(f"{split.name} is damaged or is not gzip: {error}") from None

    def _rows(self, split: Split, stream: IO[bytes], columns: Sequence[Column]) -> Iterator[Row]:
        raise NotImplementedError

    def _text_lines(self, name: str, stream: IO[bytes]) -> Iterator[str]:
        """A whole file's lines, with their endings."""
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        raw = gzip.GzipFile(fileobj=stream) if is_gzip(name) else stream
        text = io.TextIOWrapper(raw, encoding, newline="")
        while line := text.readline(MAX_ROW_CHARACTERS):
            yield within_limit(name, line)

    def _find_columns(
        self, file: str, names: Iterable[str], columns: Sequence[Column]
    ) -> dict[str, int]:
        """The position among `names` of each column that is there."""
        positions: dict[str, list[tuple[int, str]]] = {}
        for position, name in enumerate(names):
            positions.setdefault(fold_name(name), []).append((position, name))
        found = {}
        for column in columns:
            stated = self.columns.get(column.name)
            matches = positions.get(fold_name(stated or column.name), [])
            matches = [match for match in matches if match[1] == stated] or matches
            if len(matches) > 1:
                raise RunStopped(
                    f"{file}: both {matches[0][1]!r} and {matches[1][1]!r} match the column "
                    f"{column.name}: name one exactly in the source's `columns`"
                )
            if matches:
                found[column.name] = matches[0][0]
        return found

    def _missing(self, file: str, missing: Iterable[str], present: Sequence[str]) -> RunStopped:
        wanted = ", ".join(repr(self.columns.get(name, name)) for name in missing)
        has = ", ".join(repr(name[:40]) for name in present[:30]) + ", ..." * (len(present) > 30)
        return RunStopped(
            f"{file} has no column {wanted}" + (has and f" (it has {has})") + ": correct `input`, "
            "or give the file's name for it in the source's `columns`"
        )


def is_gzip(name: str) -> bool:
    return name.lower().endswith(".gz")


def within_limit(file: str, line: str) -> str:
    if len(line) >= MAX_ROW_CHARACTERS:
        raise RunStopped(f"{file} has a line over the limit of {MAX_ROW_CHARACTERS // 2**20} MB")
    return line
