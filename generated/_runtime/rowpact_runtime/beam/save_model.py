"""Download a KerasHub preset, and save it as the .keras file that a pipeline loads."""

import argparse
import gc
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from apache_beam.io.filesystems import FileSystems

from ..core.engine import RunStopped
from ..engines.keras.framework import loading
from .launch import enter_project
from .storage import explained, files_under

CHUNK_BYTES = 2**26


def main(
    paths: Sequence[str],
    script: str,
    explanation: str | None,
    access: Callable[[], Any] = nullcontext,
) -> None:
    """`paths` are the pipeline's model files. `access` signs in to where they are kept."""
    parser = argparse.ArgumentParser(
        description=explanation, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("preset", help="such as gemma3_instruct_4b_text")
    parser.add_argument("--path", choices=paths, default=paths[0], required=len(paths) > 1)
    parser.add_argument("--dtype", default="bfloat16", help="Gemma's own is bfloat16")
    parser.add_argument("--replace", action="store_true", help="overwrite a file that is there")
    arguments = parser.parse_args()
    is_folder = Path(arguments.preset).is_dir()
    preset = str(Path(arguments.preset).resolve()) if is_folder else arguments.preset
    enter_project(script)
    try:
        with access():
            if files_under(arguments.path) and not arguments.replace:
                raise RunStopped(f"{arguments.path} exists: pass --replace to overwrite it")
            save(preset, arguments.dtype, arguments.path)
    except RunStopped as error:
        sys.exit(f"Error: {error}")
    print(f"Saved {arguments.preset} as {arguments.path}")


def save(preset: str, dtype: str, path: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.keras")
        with loading(preset):
            from ..engines.keras.opening import open_model

            open_model(preset, None, dtype).model.save(file)
            gc.collect()
            open_model(str(file), None)  # KerasHub saves some models that it cannot load again.
        with explained("write", path), file.open("rb") as source, FileSystems.create(path) as copy:
            shutil.copyfileobj(source, copy, CHUNK_BYTES)
