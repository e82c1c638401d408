"""These need no account and no model weights."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TARGETS = sorted({folder.name for folder in ROOT.glob("generated/[a-z]*/*") if folder.is_dir()})


def rowpact(*arguments):
    command = [sys.executable, "-c", "from rowpact.cli.main import main; main()", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_generated_code_matches_the_specs():
    rowpact("generate", "--check")


@pytest.mark.parametrize("target", TARGETS)
def test_the_generated_code_runs(target):
{% if cookiecutter._draft %}
    if target == "local" and not (ROOT / "{{ cookiecutter._draft.path }}").exists():
        pytest.skip("its source is not in git: see .gitignore")
{% endif %}
    for job in json.loads(rowpact("smoke", "--target", target, "--json")):
        assert job["rows_out"] > 0
