"""The steps that ask no model, on job.sql and job.py."""

import pytest

from tests.databricks.jobs import PLATFORMS, Job, check_stage_cases
from tests.stage_cases import TABLES

CASES = [
    pytest.param(platform, table, id=f"{platform}-{table.name}")
    for platform in PLATFORMS
    for table in TABLES
    if table.runs_in_sql or platform != "databricks-sql"
]


@pytest.mark.parametrize(("platform", "table"), CASES)
def test_the_cases_of_every_platform(tmp_path, workspace, platform, table):
    check_stage_cases(Job(tmp_path, platform, workspace), table)
