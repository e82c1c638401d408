"""The project's one runtime, and the folders that are exported with their own."""

import compileall
import copy
import json
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.dataflow.targets import STORED_GEMMA, on_dataflow
from tests.support.project import REPOSITORY, Project, rowpact

RELEASED = REPOSITORY / "tests/released"
SHARED = "generated/_runtime/rowpact_runtime"
WAREHOUSE = {
    "platform": "databricks-sql",
    "source": {"type": "table", "name": "main.shop.rows"},
    "sink": {"type": "table", "name": "main.shop.labels"},
    "model": {"endpoint": "system.ai.gemma-3-12b"},
}


@pytest.fixture
def project(tmp_path):
    """Two specs. Only `other` writes Parquet."""
    project = Project(tmp_path / "project")
    other = copy.deepcopy(project.spec) | {"name": "other"}
    other["targets"]["local"]["sink"] = {"type": "parquet", "path": "out/other"}
    (project.root / "specs/other.yaml").write_text(yaml.safe_dump(other))
    project.generate()
    return project


def is_current(root):
    return rowpact(root, "generate", "--check").exit_code == 0


def as_an_older_rowpact_left_it(project):
    (project.root / SHARED / "core/steps.py").write_text("# Older.\n")
    with (project.root / "generated/other/local/main.py").open("a") as main:
        main.write("# Older.\n")


def test_thirty_specs_with_three_targets_commit_few_files(tmp_path):
    project = Project(tmp_path)
    local = copy.deepcopy(project.target) | {"model": {"engine": "keras", "path": "gemma.keras"}}
    cloud = on_dataflow(project, gpu="nvidia-l4") | {"model": STORED_GEMMA}
    project.spec["targets"] = {"local": local, "gpu": cloud, "warehouse": WAREHOUSE}
    for number in range(29):
        spec = project.spec | {"name": f"job_{number}"}
        (tmp_path / f"specs/job_{number}.yaml").write_text(yaml.safe_dump(spec))
    project.generate()
    assert len(list(tmp_path.glob("generated/job*/*/README.md"))) == 90
    assert len(project.stored("generated")) + 30 <= 900
    assert len(project.stored("generated/job/local")) <= 10


def test_one_spec_keeps_the_modules_of_the_others_and_does_not_read_their_specs(project):
    before = project.stored("generated")
    (project.root / "specs/other.yaml").write_text("half: [typed")
    assert "Up to date" in project.cli("generate", "specs/job.yaml").output
    assert project.stored("generated") == before


def test_a_module_goes_with_the_last_spec_that_uses_it(project):
    before = set(project.stored(SHARED))
    (project.root / "specs/other.yaml").unlink()
    project.generate()
    assert "parquet_format.py" in {path.name for path in before - set(project.stored(SHARED))}
    project.spec["targets"] = {"warehouse": WAREHOUSE}
    project.generate()
    assert [path.name for path in (project.root / "generated").iterdir()] == ["job"]


def test_a_newer_runtime_regenerates_the_other_specs(project):
    as_an_older_rowpact_left_it(project)
    checked = project.cli("generate", "specs/job.yaml", "--check")
    assert (checked.exit_code, f"changed {SHARED}/core/steps.py" in checked.output) == (1, True)
    assert "specs/other.yaml" in project.cli("generate", "specs/job.yaml").output
    assert is_current(project.root)


def test_a_spec_that_imports_a_module_that_is_gone_is_regenerated(project):
    with (project.root / "generated/other/local/main.py").open("a") as main:
        main.write("from rowpact_runtime.core.retired import name\n")
    assert project.cli("generate", "specs/job.yaml").exit_code == 0
    assert is_current(project.root)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda spec: spec.write_text("half: [typed"), "fix its spec first\nspecs/other.yaml:"),
        (lambda spec: spec.rename(spec.with_stem("moved")), "`rowpact generate` with no spec"),
        (lambda spec: spec.write_text(spec.read_text().replace(": other", ": b")), "renamed"),
    ],
)
@pytest.mark.parametrize("command", ["generate", "run"])
def test_a_newer_runtime_waits_for_a_spec_that_cannot_follow(project, spoil, message, command):
    as_an_older_rowpact_left_it(project)
    spoil(project.root / "specs/other.yaml")
    before = project.stored("generated")
    result = project.cli(command, "specs/job.yaml")
    assert (result.exit_code, project.stored("generated")) == (1, before)
    assert message in result.output


def test_specs_that_are_generated_at_once_all_keep_their_modules(project):
    shutil.rmtree(project.root / "generated")
    command = [sys.executable, "-c", "from rowpact.cli.main import main; main()", "generate"]
    specs = sorted(project.root.glob("specs/*"))
    processes = [subprocess.Popen([*command, spec], stdout=subprocess.DEVNULL) for spec in specs]
    assert [process.wait() for process in processes] == [0, 0]
    assert is_current(project.root)


def test_a_released_project_is_upgraded_and_keeps_the_users_files(tmp_path):
    """The specs are the released examples, and the manifest is one that the release wrote."""
    for name in ("specs", "generated"):
        shutil.copytree(RELEASED / name, tmp_path / name)
    old = tmp_path / "generated/booking_details"
    for name in (old / ".rowpact-files").read_text().splitlines()[1:]:
        (old / name).parent.mkdir(parents=True, exist_ok=True)
        (old / name).write_text("# Released.\n")
    compileall.compile_dir(old, quiet=1)
    mine = old / "server/booking_details_pipeline/runtime/beam/mine.py"
    mine.write_text("mine")

    # That spec still has its own runtime, so another can go first.
    assert rowpact(tmp_path, "generate", "specs/question_embeddings.yaml").exit_code == 0
    assert (old / "local/main.py").read_text() == "# Released.\n"

    result = rowpact(tmp_path, "generate", "--json")
    assert result.exit_code == 0, result.output
    assert len(json.loads(result.stdout)["targets"]) == 17
    assert [path for path in old.glob("*/*/runtime/**/*") if path.is_file()] == [mine]
    assert not (old / "local/booking_details_pipeline/runtime").exists()
    assert not (old / "local/.dockerignore").exists()
    assert is_current(tmp_path)


def export(project, folder):
    return project.cli("export", "folder", "specs/job.yaml", "--target", "local", folder)


def test_an_export_has_only_its_own_modules_and_is_updated_in_place(project, tmp_path):
    def names():
        assert export(project, tmp_path / "shipped").exit_code == 0
        return {path.name for path in project.stored(tmp_path / "shipped")}

    first = names()
    assert "steps.py" in first and "parquet_format.py" not in first
    (tmp_path / "shipped/notes.txt").write_text("mine")
    project.target["sink"]["type"] = "parquet"
    assert "parquet_format.py" in names()
    project.target["sink"]["type"] = "jsonl"
    assert names() == first | {"notes.txt"}
    assert not [t for t in project.stored(tmp_path / "shipped").values() if b"../../_runtime" in t]


@pytest.mark.parametrize("was_exported", [False, True])
def test_an_export_never_replaces_what_the_user_wrote(project, tmp_path, was_exported):
    folder = tmp_path / "shipped"
    folder.mkdir()
    if was_exported:
        export(project, folder)
    (folder / "README.md").write_text("mine")
    before = project.stored(folder)
    project.step["prompt"] = "Again: {{ text }}"
    result = export(project, folder)
    assert (result.exit_code, project.stored(folder)) == (1, before)
    assert "README.md, so it stays" in result.output


@pytest.mark.parametrize("folder", ["generated/job/copy", "generated/copy", "specs/job.yaml"])
def test_an_export_to_a_wrong_place_is_refused(project, folder):
    before = project.stored(".")
    assert (export(project, folder).exit_code, project.stored(".")) == (2, before)


def test_a_target_that_was_copied_without_the_runtime_says_so(project, tmp_path):
    copied = shutil.copytree(project.folder, tmp_path / "copied")
    done = subprocess.run([sys.executable, copied / "main.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "_runtime is missing. To move a target, use `rowpact export folder`" in done.stderr
