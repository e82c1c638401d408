"""Run a script in a fresh process that has Beam imported already, which is most of a short run."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["apache_beam", "apache_beam.ml.inference.base", __name__])


def run_forked(script, arguments, cwd, env, timeout):
    """Its exit status, and what it printed."""
    with tempfile.NamedTemporaryFile() as log:
        process = CONTEXT.Process(target=_run, args=(str(script), arguments, cwd, env, log.name))
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
        return process.exitcode, Path(log.name).read_text()


def _run(script, arguments, cwd, env, log):
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    os.chdir(cwd)
    sys.argv = [script, *map(str, arguments)]
    sys.path.insert(0, os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")
