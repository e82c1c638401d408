"""The one table of cases, on the Python checker, job.sql and job.py."""

import pytest

from rowpact.runtime.core.engine import Answer
from rowpact.runtime.core.prompts import render
from rowpact.runtime.core.rows import Place, checked_row
from rowpact.runtime.core.spellings import Spelling
from rowpact.runtime.core.steps import Reject
from tests.cases import TABLES, expected
from tests.databricks.jobs import Job, check_cases

every_table = pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)


@every_table
def test_python(tmp_path, table):
    project = Job(tmp_path)
    project.spec = table.spec(project.target)
    job = project.resolved()
    (step,) = job.steps
    found = []
    for row in table.rows:
        checked = checked_row(job.input, row, Place("cases", 0, "row", 1), Spelling())
        values, reject = checked.values, checked.reject
        if reject:
            found.append((None, None, "input", None))
            continue
        if not step.applies_to(values):
            found.append((None, None, "ok", dict.fromkeys(table.step["output"])))
            continue
        prompt = render(step.prompt, values)
        verdict = step.judge(Answer(table.answers[prompt]))
        outcome = (verdict.reason, None) if isinstance(verdict, Reject) else ("ok", verdict)
        found.append((prompt, table.answers[prompt], *outcome))
    assert found == expected(table)


@every_table
def test_generated_job(job, table):
    check_cases(job, table)
