"""Documents, JSON arrays and workbooks, through generated code and each command."""

import json
import shutil
import sys

import pytest

from tests.support.pdfs import encrypted_pdf, pdf
from tests.support.workbooks import workbook

TABLE = [["id", "text", "reply"], [1, "one", "ONE"], [2, "two", "wrong"]]
FILES = {
    "json": json.dumps([dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]).encode(),
    "xlsx": workbook(Cover=[["About"]], Data=[["Title"], [], *TABLE]),
}


def said(project, *arguments):
    result = project.cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def documents(project):
    project.spec["input"] = {"path": {"type": "string", "key": True}, "text": "string"}
    project.spec["quality"] = {"max_reject_rate": 0.5}
    project.target["source"] = {"type": "files", "path": "./in"}
    (project.root / "in/sub").mkdir(parents=True)
    for name, content in {
        "a.pdf": encrypted_pdf(),
        "b.txt": b"two",
        "sub/c.pdf": pdf("three"),
    }.items():
        (project.root / "in" / name).write_bytes(content)
    return project


def test_documents_run_and_keep_their_paths_when_the_project_moves(
    documents, server, tmp_path_factory
):
    documents.run()
    expected = [("in/b.txt", "TWO"), ("in/sub/c.pdf", "THREE")]
    assert sorted((row["path"], row["reply"]) for row in documents.output) == expected
    (reject,) = documents.rejects
    assert reject["row"] == {"path": "in/a.pdf", "text": None}
    assert reject["detail"].startswith("in/a.pdf: the PDF is encrypted")
    assert "pypdfium2==" in (documents.folder / "requirements.txt").read_text()

    documents.root = shutil.copytree(documents.root, tmp_path_factory.mktemp("other") / "project")
    (documents.root / "labels.csv").write_text("path,reply\nin/sub/c.pdf,THREE\n")
    assert "100" in said(documents, "eval", "--labels", "labels.csv")
    assert "in/sub/c.pdf" in said(documents, "preview", "--json", "--input", "in/sub")
    assert "TWO" in said(documents, "preview", "--input", "in/b.txt")
    assert "2 of the first 3 rows meet" in said(documents, "doctor")
    assert "2 rows out, 1 rejected" in said(documents, "smoke")


def test_only_targets_that_read_a_format_install_its_library(documents):
    documents.target["source"]["path"] = "in/*.txt"
    documents.generate()
    requirements = (documents.folder / "requirements.txt").read_text()
    assert "pypdfium2" not in requirements and "openpyxl" not in requirements


@pytest.mark.parametrize(
    ("column", "message"),
    [("integer", "gives `path` as a string"), ({"type": "string", "sensitive": True}, "quote it")],
)
def test_a_path_is_plain_text(documents, column, message):
    documents.spec["input"]["path"] = column
    assert message in documents.cli("validate").output


@pytest.mark.parametrize("kind", FILES)
def test_rows_in_each_command(project, kind):
    (project.root / f"rows.{kind}").write_bytes(FILES[kind])
    assert "TWO" in said(project, "preview", "--input", f"rows.{kind}")
    project.target["source"] = {"type": kind, "path": f"rows.{kind}"}
    assert "50" in said(project, "eval", "--labels", f"rows.{kind}")
    assert "2 rows" in said(project, "plan")
    assert "2 of the first 2 rows meet" in said(project, "doctor")
    assert "2 rows out" in said(project, "smoke")


def test_a_missing_library_names_its_extra(project, monkeypatch):
    (project.root / "rows.xlsx").write_bytes(FILES["xlsx"])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    result = project.cli("plan", "--input", "rows.xlsx")
    assert result.exit_code == 2 and "needs rowpact's xlsx extra" in result.output
