"""Feed a streaming pipeline from a loopback Pub/Sub, and collect what it publishes."""

import json
import time
from pathlib import Path

from rowpact.job.job import Job
from rowpact.platforms.base import Outcome
from rowpact.platforms.beam.render import package_name
from rowpact.platforms.beam.smoke.process import driver
from rowpact.platforms.beam.smoke.pubsub import LoopbackPubSub
from rowpact.platforms.beam.spec.cloud import PubSubSource
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.platforms.samples import made_rows
from rowpact.platforms.stand_in import rows_due
from rowpact.runtime.core.columns import Values
from rowpact.runtime.io.inline import InlineSource

TOPICS = {
    "sink": "projects/smoke-test/topics/output",
    "rejects": "projects/smoke-test/topics/rejects",
}
MALFORMED = b"\xff not text"
PATIENCE_SECONDS = 90


def smoke_stream(
    job: Job[BeamTarget], source: PubSubSource, folder: Path, verbose: bool
) -> Outcome:
    rows = made_rows(job)
    messages = [MALFORMED, *(_message(row, source) for row in rows)]
    due = 1 + rows_due(job, list(InlineSource(tuple(rows)).read(job.input)))
    setting = {"package": package_name(job), **TOPICS}
    with (
        LoopbackPubSub() as pubsub,
        driver(folder, setting, verbose, PUBSUB_EMULATOR_HOST=pubsub.address) as process,
    ):
        pubsub.deliver(source.subscription, messages)
        output, rejects = (pubsub.published[topic] for topic in TOPICS.values())
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(output) + len(rejects) < due and time.monotonic() < deadline:
            if process.poll() is not None:
                break
            time.sleep(0.05)
    return Outcome(len(messages), [*map(json.loads, output)], [*map(json.loads, rejects)], due)


def _message(row: Values, source: PubSubSource) -> bytes:
    if source.format == "json":
        return json.dumps({source.columns.get(name, name): row[name] for name in row}).encode()
    (value,) = row.values()
    return (value if isinstance(value, str) else json.dumps(value)).encode()
