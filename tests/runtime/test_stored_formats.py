"""What a release has stored must open in every later one. These values never change."""

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import Parameters
from rowpact.runtime.core.identity import request_for, row_identity
from rowpact.runtime.core.ledger import Entry, Namespaces
from rowpact.runtime.core.prompts import Slot
from rowpact.runtime.core.rows import Place, Row
from rowpact.runtime.core.steps import Step
from rowpact.runtime.engines.openai.model import OpenAIModel
from rowpact.runtime.io.ledger_files import decode_entries


def test_ledger_format_1():
    step = Step(
        name="s",
        system="Be brief.",
        examples=(("a", "b"),),
        prompt=("é ", Slot("text")),
        format="json",
        output=(Column("n", "integer", minimum=1), Column("s", "string", enum=("a",))),
        parameters=Parameters(stop=("\n",)),
    )
    identity = OpenAIModel(base_url="http://localhost/v1", name="m").identity()
    assert Namespaces.of(step.task, identity).format_1 == "accfb454d452d6570f83f6cbe3d8cadb"
    assert request_for(step, {"text": "x"}).key == "cf73bfa7236e8420844a246a4bd0c488"
    row = Row({"id": 1}, Place("f", 0, "line", 1))
    assert (
        row_identity(row, [Column("id", "integer", key=True)]) == "080a9ed428559ef602668b4c00f114f1"
    )
    lines = [b'{"key": "k", "at": 1.5, "text": "t", "status": "ok"}', b'{"key": "cut", "at', b"\0"]
    assert list(decode_entries(lines)) == [Entry("k", 1.5, "t", "ok")]
