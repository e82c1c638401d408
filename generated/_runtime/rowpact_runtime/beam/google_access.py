"""Run a pipeline that uses Google Cloud, and put Google's refusals in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

import google.auth
from apache_beam.options.pipeline_options import PipelineOptions
from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import DefaultCredentialsError, RefreshError

from ..core.engine import RunStopped
from .flags import Flags
from .launch import Build, run_to_end


@contextmanager
def signed_in() -> Iterator[None]:
    try:
        # Without credentials Beam retries in silence for half a minute, then goes on anonymously.
        google.auth.default()
        yield
    except (DefaultCredentialsError, RefreshError):
        raise RunStopped(
            "there are no valid Google credentials: run `gcloud auth application-default login`"
        ) from None
    except GoogleAPIError as error:
        raise RunStopped(f"Google Cloud refused: {' '.join(str(error).split())}") from error


def run_signed_in(build: Build, options: PipelineOptions, flags: Flags) -> None:
    with signed_in():
        run_to_end(build, options, flags)
