"""A topic that gets each record as a JSON message."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import apache_beam as beam
from google.api_core.exceptions import NotFound, PermissionDenied
from google.cloud import pubsub

from ...core.columns import Column
from ...core.engine import RunStopped
from ...io.jsonl_format import Jsonl
from .watch import Watch

MESSAGE_BYTES = 9_000_000  # The limit is 10 MB, with the envelope.
REQUEST_MESSAGES = 1000


@dataclass(frozen=True)
class Topic:
    name: str
    max_bytes = MESSAGE_BYTES

    def prepare(self, owner: str, role: str, columns: Sequence[Column]) -> None:
        self.check(owner, role, columns)

    def check(self, owner: str, role: str, columns: Sequence[Column]) -> None:
        with looking_up(self.name), pubsub.PublisherClient() as client:
            retains = client.get_topic(topic=self.name).message_retention_duration
            if not retains and not any(client.list_topic_subscriptions(topic=self.name)):
                raise RunStopped(
                    f"{self.name} has no subscription, so Pub/Sub would drop the {role}: create one"
                )

    def write(self, records: Any, columns: Sequence[Column], watch: Watch) -> Any:
        # Dataflow's own WriteToPubSub publishes after the source's messages are acknowledged, so a
        # cancel could lose rows, and a refusal would never be seen here.
        return (
            records
            | "Batch" >> beam.BatchElements(REQUEST_MESSAGES, REQUEST_MESSAGES)
            | "Publish" >> beam.FlatMap(_write, self.name, columns, watch)
        )


def _write(records: Any, topic: str, columns: Any, watch: Any) -> Iterator[Any]:
    fitting = []
    for record, data in zip(records, Jsonl().encode(records, columns).splitlines(), strict=True):
        if len(data) <= MESSAGE_BYTES:
            fitting.append(data)
        else:
            yield record, f"the message is {len(data):,} bytes, over the limit of {MESSAGE_BYTES:,}"
    watch.persist(partial(_publish, topic, fitting))


def _publish(topic: str, messages: list[bytes]) -> None:
    for sent in [_publisher().publish(topic, data) for data in messages]:
        sent.result()


@cache
def _publisher() -> Any:
    return pubsub.PublisherClient(pubsub.types.BatchSettings(max_messages=REQUEST_MESSAGES))


@contextmanager
def looking_up(name: str) -> Iterator[None]:
    """Explain why a topic or subscription cannot be had."""
    try:
        yield
    except NotFound:
        raise RunStopped(f"{name} does not exist: create it first") from None
    except PermissionDenied:
        raise RunStopped(f"cannot look at {name}: this account needs roles/pubsub.viewer") from None
