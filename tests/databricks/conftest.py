import pytest

from rowpact.platforms.databricks.smoke.sail import sail_session
from rowpact.platforms.databricks.smoke.workspace import LocalWorkspace
from tests.databricks.jobs import PLATFORMS, Job


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("warehouse")
    with sail_session(scratch) as spark:
        yield LocalWorkspace(spark, scratch)


@pytest.fixture(params=PLATFORMS)
def job(request, tmp_path, workspace):
    return Job(tmp_path, request.param, workspace)


@pytest.fixture
def sql_job(tmp_path, workspace):
    """For what job.sql and job.py do with the same statement."""
    return Job(tmp_path, workspace=workspace)
