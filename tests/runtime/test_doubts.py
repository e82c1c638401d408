"""Which answers of a format 1 ledger are asked for again."""

import json

import pytest

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.doubts import may_be_cut
from rowpact.runtime.core.steps import Step


def column(kind, **constraints):
    return Column("v", kind, **constraints)


def step_for(output, answer_format="json"):
    return Step(name="ask", prompt=("",), format=answer_format, output=(output,))


PEOPLE = column("integer", maximum=100, nullable=True)
STARS = column("integer", minimum=1, maximum=5)
CODE = column("string", pattern="[A-Z]{2}-[0-9]{2}")
TAGS = column("array", items=column("string"), max_length=2)
CASES = [
    (PEOPLE, 75, "We were 750 people", True),
    (PEOPLE, 75, "We were seven hundred and fifty", True),
    (PEOPLE, 10, "", True),
    (PEOPLE, 75, "We were 75 people", False),
    (PEOPLE, 4, "We were four", False),
    (PEOPLE, 4, "We were four, at 45 Main Street", False),
    (PEOPLE, None, "We were 750 people", False),
    (PEOPLE, 101, "Already a reject: 1010", False),
    (column("integer", minimum=-50), -27, "It was -273 degrees", True),
    (column("integer", minimum=-50), -27, "", True),
    (column("integer", minimum=-50), 27, "", False),
    (column("integer"), 2, "It took 2.5 hours", True),
    (column("integer"), 1, "It cost 1,000 euros", True),
    (column("integer"), 1000, "It cost 1,000 euros", False),
    (column("integer"), 2, "It took 25 hours, twice", False),
    (column("number"), 1.5, "It cost 1,500 euros", True),
    (column("number", maximum=100), 75.5, "It weighs 750.5 kg", True),
    (column("number", minimum=0, maximum=1), 0.9, "I bought 2 for 15 euros", False),
    (STARS, 1, "10 stars!", True),
    (STARS, 5, "Great, and only 20 euros", False),
    (column("integer", enum=(1, 2, 3, 4, 5)), 1, "10 stars!", True),
    (column("integer", enum=(200, 404)), 404, "Not found", False),
    (column("integer", minimum=0, maximum=100), 85, "A good essay", False),
    (column("string", enum=("1", "2")), "1", "10 stars!", True),
    (column("string", enum=("1", "2")), "1", "Poor", False),
    (column("string", enum=("good", "bad")), "good", "My goodness", False),
    (CODE, "AB-12", "Order AB-123", True),
    (CODE, "AB-12", "Order ab 123", True),
    (CODE, "AB-12", "Order AB-12.", False),
    (column("string", pattern="[0-9]+"), "12", "A dozen", False),
    (column("string", pattern="[A-Z]{2}"), "US", "Made in the USA", True),
    (column("string", pattern="[A-Z]{2}"), "FR", "Made in France", False),
    (column("string", max_length=3), "abc", "abcdef", False),
    (column("date"), "2026-03-04", "2026-03-04T10:00", False),
    (TAGS, ["a", "b"], "", True),
    (TAGS, ["a"], "", False),
    (column("array", items=column("object", fields=(PEOPLE,))), [{"v": 4}, {"v": 75}], "", True),
    (column("array", items=column("object", fields=(PEOPLE,))), [{"v": 4}], "", False),
]


@pytest.mark.parametrize("keras", [False, True])
@pytest.mark.parametrize(("output", "value", "prompt", "expected"), CASES)
def test_a_json_answer(output, value, prompt, expected, keras):
    assert may_be_cut(step_for(output), json.dumps({"v": value}), prompt, keras=keras) is expected


def test_only_the_keras_engine_held_plain_text_to_a_pattern():
    step = step_for(CODE, "text")
    assert may_be_cut(step, "AB-12", keras=True)
    assert not may_be_cut(step, "AB-12")
    assert may_be_cut(step_for(column("string", enum=("1", "2")), "text"), "1", "10 stars!")


def test_a_vector_and_a_broken_answer_are_kept():
    assert not may_be_cut(step_for(column("vector", dimensions=3), "vector"), "[1, 2]")
    assert not may_be_cut(step_for(PEOPLE), '{"v": 75')


def test_gemma_4s_thinking_block_without_its_tags():
    step = step_for(column("string"), "text")
    assert may_be_cut(step, "thought\nParis", keras=True)
    assert not may_be_cut(step, "thought\nParis")
    assert not may_be_cut(step, "thoughtful", keras=True)
