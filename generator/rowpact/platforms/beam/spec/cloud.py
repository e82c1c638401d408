"""Sources and sinks in Pub/Sub and BigQuery."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from rowpact.spec.base import SinkSpec, matching
from rowpact.spec.files import FileSink, RecordSource
from rowpact.spec.modes import SinkWithMode

PROJECT = r"(?:[a-z][a-z0-9.-]*:)?[a-z0-9][a-z0-9-]{0,29}"
# Beam takes no project number here, and no ID shorter than a real one.
PUBSUB_PROJECT = r"projects/[a-z][a-z0-9:.-]{4,61}[a-z0-9]"
PUBSUB_NAME = r"[A-Za-z][A-Za-z0-9._~+%-]{2,246}"
TABLE = rf"{PROJECT}\.[A-Za-z0-9_]{{1,1024}}\.[A-Za-z0-9_-]{{1,1000}}"
TOPIC = rf"{PUBSUB_PROJECT}/topics/{PUBSUB_NAME}"


def _standard_table(name: object) -> object:
    """BigQuery's console and tools also write `project.dataset.table` and project:dataset.table."""
    if not isinstance(name, str):
        return name
    return re.sub(r"^([^.:]+):(?=[^.]+\.[^.]+$)", r"\1.", name.strip("`"))


TableName = Annotated[
    str, BeforeValidator(_standard_table), matching(TABLE, "a table: write project.dataset.table")
]
TopicName = Annotated[str, matching(TOPIC, "a topic: write projects/PROJECT_ID/topics/NAME")]
SubscriptionName = Annotated[
    str,
    matching(
        rf"{PUBSUB_PROJECT}/subscriptions/{PUBSUB_NAME}",
        "a subscription: write projects/PROJECT_ID/subscriptions/NAME",
    ),
]
SecretName = Annotated[
    str,
    # The value is not echoed: it may be the secret itself.
    Field(pattern=r"^projects/[a-z0-9.:-]+/secrets/[A-Za-z0-9_-]+(/versions/[A-Za-z0-9_-]+)?$"),
    AfterValidator(lambda name: name if name.count("/") > 3 else f"{name}/versions/latest"),
]


class BigQuerySource(RecordSource):
    type: Literal["bigquery"] = Field(description="A BigQuery table or view.")
    table: TableName = Field(description="project.dataset.table")
    where: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="A GoogleSQL condition that chooses the rows."
    )


class PubSubSource(RecordSource):
    type: Literal["pubsub"] = Field(description="Pub/Sub messages. The pipeline streams.")
    subscription: SubscriptionName = Field(description="projects/PROJECT/subscriptions/NAME")
    format: Literal["json", "text"] = Field(
        "json", description="A message is a JSON object, or the text of the one input column."
    )
    latency: float = Field(
        0.2, ge=0, le=60, description="The most seconds that a row waits for a batch to fill."
    )


class BigQuerySink(SinkWithMode):
    type: Literal["bigquery"] = Field(description="A table with the contract's schema.")
    table: TableName = Field(description="project.dataset.table")


class PubSubSink(SinkSpec):
    type: Literal["pubsub"] = Field(description="One JSON message for each row of a stream.")
    topic: TopicName = Field(description="projects/PROJECT/topics/NAME")


class WindowedFileSink(FileSink):
    window: float | None = Field(
        None, gt=0, le=86400, description="Streaming: the seconds between files. By default 60."
    )
