"""Steps that change the number of rows, in an unchanged generated stream."""

import pytest

from tests.beam.test_stages_on_beam import use_table
from tests.dataflow.targets import (
    SUBSCRIPTION,
    TOPIC,
    as_stream,
    lines,
    published,
    reaching,
    streaming,
)
from tests.stage_cases import COLLECTED, SPLIT, expected, outcome

REJECTS = f"{TOPIC}_rejects"


@pytest.mark.parametrize("table", [COLLECTED, SPLIT], ids=lambda table: table.name)
def test_a_stream_gives_what_a_batch_gives(project, cloud, server, table):
    as_stream(project)
    use_table(project, server, table)
    cloud.pubsub.deliver(SUBSCRIPTION, lines(table.rows))
    due = len(table.output) + len(table.rejects)
    with streaming(project, reaching(server, cloud)) as until:
        until(lambda: sum(len(cloud.pubsub.published[t]) for t in (TOPIC, REJECTS)) >= due)
    assert outcome(published(cloud, TOPIC), published(cloud, REJECTS)) == expected(table)
