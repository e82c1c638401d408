"""Tell plain cookiecutter where the copy of rowpact that holds this template came from."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

from jinja2.ext import Extension

CHECKOUT = Path(__file__).resolve().parents[2]


def origin_of_template():
    """The checkout's remote at this commit, or else the checkout itself."""
    if not (CHECKOUT / "pyproject.toml").exists():
        from rowpact.console.origin import requirement  # The template is part of an installed copy.

        return requirement().partition(" @ ")[2]
    with suppress(OSError, subprocess.CalledProcessError):
        remote, commit = _git("remote", "get-url", "origin"), _git("rev-parse", "HEAD")
        remote = re.sub(r"^(https?://)[^/@]*@", r"\1", remote)  # Never a token.
        remote = re.sub(r"^(\w+@[\w.-]+):", r"ssh://\1/", remote)
        if "://" in remote:
            return f"git+{remote}@{commit}"
    return CHECKOUT.as_uri()


def _git(*arguments):
    command = ["git", "-C", CHECKOUT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


class Origin(Extension):
    def __init__(self, environment):
        super().__init__(environment)
        environment.globals["origin_of_template"] = origin_of_template
