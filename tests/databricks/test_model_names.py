"""A hosted model has an old name and a new one, and changing between them costs nothing."""

import pytest

from rowpact.platforms.databricks.spec import Endpoint
from tests.support.project import numbered


@pytest.mark.parametrize(
    ("endpoint", "stored"),
    [
        ("databricks-gemma-3-12b", "databricks-gemma-3-12b"),
        ("system.ai.gemma-3-12b", "databricks-gemma-3-12b"),
        ("System.AI.Gemma-3-12b", "databricks-gemma-3-12b"),
        ("system.ai.databricks-gemma-3-12b", "databricks-gemma-3-12b"),
        ("main.ai.gemma-3-12b", "main.ai.gemma-3-12b"),
        ("gemma-3-12b", "gemma-3-12b"),
        ("my-databricks-gemma", "my-databricks-gemma"),
    ],
)
def test_the_name_in_the_ledger(endpoint, stored):
    assert Endpoint(endpoint=endpoint).identity() == [stored, None, None]


def test_the_new_name_reuses_the_answers_of_the_old_one(job):
    job.load(numbered(2))
    job.target["model"] = {"endpoint": "databricks-gemma-3-12b"}
    assert len(job.run()) == 2
    job.load(numbered(3))
    job.target["model"] = {"endpoint": "system.ai.gemma-3-12b"}
    assert job.run() == ["row 2"]
    assert [endpoint for _, endpoint, *_ in job.calls] == ["system.ai.gemma-3-12b"]
    job.target["model"] = {"endpoint": "system.ai.gemma-3-27b"}
    assert len(job.run()) == 3
