"""Documents, a JSON array and a workbook in the storage emulator."""

import json

import pytest

from tests.support.pdfs import pdf
from tests.support.workbooks import workbook

PATH = "gs://my-bucket/in/a.pdf"
FILES = {
    "files": ("a.pdf", pdf("one")),
    "json": ("a.json", json.dumps([{"path": PATH, "text": "one"}])),
    "xlsx": ("a.xlsx", workbook([["path", "text"], [PATH, "one"]])),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_stored_file_is_read(project, cloud, kind):
    name, content = FILES[kind]
    cloud.storage.put(f"in/{name}", content)
    project.spec["input"] = {"path": {"type": "string", "key": True}, "text": "string"}
    project.target["source"] = {"type": kind, "path": "gs://my-bucket/in"}
    project.run(env=cloud.env)
    assert project.output == [{"path": PATH, "text": "one", "reply": "ONE"}]
