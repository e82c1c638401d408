"""A grammar steers the model, and never ends a value that the model would go on with."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import Parameters
from rowpact.runtime.core.steps import Step
from rowpact.spec.patterns import portable_pattern
from tests.engine.asking import ask


def column(kind, **constraints):
    return Column("v", kind, **constraints)


def step_for(output, answer_format="json", examples=None):
    def answer(value):
        return json.dumps({"v": value}) if answer_format == "json" else value

    return Step(
        name="copy",
        system="Copy the value.",
        examples=tuple((prompt, answer(value)) for prompt, value in (examples or {}).items()),
        prompt=("",),
        format=answer_format,
        output=(output,),
        parameters=Parameters(max_tokens=40),
    )


PEOPLE = {"We were 4 people": 4, "We were 38 people": 38}
ROOMS = {"Room 41": "41", "Room 38": "38"}
DIGITS = ("1", "2", "3", "4", "5")
STARS = {"4 stars": "4", "2 stars": "2"}
WORDS = {"Good day": "Good day", "I like tea a lot": "I like tea a lot"}
# A step, a prompt with its good value, and prompts with what the model writes past the contract.
COPIES = {
    "bounds": (
        step_for(column("integer", minimum=1, maximum=100), examples=PEOPLE),
        ("We were 75 people", 75),
        {f"We were {number} people": number for number in ("750", "2.5", "-3")},
    ),
    "thousands": (
        step_for(column("integer"), examples=PEOPLE),
        ("We were 750 people", 750),
        {"We were 2,500 people": "2,500"},
    ),
    "integer enum": (
        step_for(column("integer", enum=(1, 2, 3, 4, 5)), examples={"4 stars": 4, "2 stars": 2}),
        ("3 stars", 3),
        {"10 stars": "10", "7 stars": "7"},
    ),
    "enum of numbers as text": (
        step_for(column("string", enum=DIGITS), "text", STARS),
        ("3 stars", "3"),
        {"10 stars": "10", "4.5 stars": "4.5"},
    ),
    "enum of numbers in JSON": (
        step_for(column("string", enum=DIGITS), examples=STARS),
        ("3 stars", "3"),
        {"10 stars": "10"},
    ),
    "pattern": (
        step_for(column("string", pattern="[0-9]{2}"), "text", ROOMS),
        ("Room 75", "75"),
        {f"Room {room}": room for room in ("750", "7", "12.5", "12B")},
    ),
    "pattern in JSON": (
        step_for(
            column("string", pattern="[A-Z]{2}-[0-9]{2}"),
            examples={"AB-41": "AB-41", "XY-38": "XY-38"},
        ),
        ("CD-75", "CD-75"),
        {"CD-750": "CD-750", "CDE-75": "CDE-75"},
    ),
    "date": (
        step_for(column("date"), examples={day: day for day in ("2026-01-02", "2025-11-12")}),
        ("2026-03-04", "2026-03-04"),
        {"2026-03-045": "2026-03-045", "2026-02-31": "2026-02-31"},
    ),
    "decimal": (
        step_for(
            column("decimal", precision=20, scale=2),
            examples={"Pay 4.17": "4.17", "Pay 987654321987.25": "987654321987.25"},
        ),
        ("Pay 12345678901234567.89", "12345678901234567.89"),
        {"Pay 12.505": "12.505"},
    ),
    "array": (
        step_for(
            column("array", items=Column("", "string"), max_length=2),
            examples={"tea, milk": ["tea", "milk"], "ham": ["ham"]},
        ),
        ("red, green", ["red", "green"]),
        {"red, green, blue, pink": '"blue", "pink"'},
    ),
    "text": (
        step_for(column("string", max_length=16), examples=WORDS),
        ("Good night", "Good night"),
        {text: text for text in ("I like coffee in the morning", 'He said "hello" and left')},
    ),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_real_model_is_never_cut_to_fit(smol, name):
    step, (good_prompt, value), excesses = COPIES[name]
    good, *others = ask(smol, step.task, [good_prompt, *excesses])
    assert step.judge(good) == {"v": value}
    for answer, written in zip(others, excesses.values(), strict=True):
        assert written in answer.text
        assert step.judge(answer).reason == "invalid_output"


@pytest.mark.parametrize(("sequel", "max_tokens"), [(". That is all.", 2), (" stars", 1)])
def test_an_enum_value_ends_where_the_model_leaves_its_number(smol, sequel, max_tokens):
    examples = {"Four": f"4{sequel}", "Two": f"2{sequel}"}
    task = step_for(column("string", enum=DIGITS), "text", examples).task
    (answer,) = ask(smol, replace(task, parameters=Parameters(max_tokens)), ["Three"])
    assert (answer.text, answer.status) == ("3", "ok")


def admits(engine, step, text):
    matcher = engine.rules(step.task).grammar.matcher.deep_copy()
    return (
        matcher.consume_tokens(engine.prompter.vocabulary.encode(text)) and matcher.is_accepting()
    )


@pytest.mark.parametrize(
    ("output", "admitted", "refused"),
    [
        (column("integer"), ["1 000", "1/2", "10k", "1e3", '4, "": null'], ['"4"', "null", "four"]),
        (column("integer", nullable=True), ["null", "4"], ["nul"]),
        (column("decimal", precision=4, scale=2), ['"1.5"', "1.5", "1,000.505"], ['"one"']),
        (column("string"), ['"a\nb"', '"5" screen"'], ['"a", "b": 1', "4"]),
        (column("string", enum=("1 star", "good")), ['"10 star"'], ['"goodness"', '"2 star"']),
        (column("string", pattern="[1-5]x[a-c]"), ['"7xa"', '"1.25xaé, or so"'], ['"x"', '"1ya"']),
        (column("timestamp"), ['"2026-03-04T10:30:00.5+02:00 or so"'], ['"today"']),
        (column("array", items=Column("", "number")), ["[]", "[1, 2.5]", "[1,000]"], ["[1, ]"]),
    ],
)
def test_what_may_go_on_and_what_is_steered(gemma, output, admitted, refused):
    found = [
        text for text in admitted + refused if admits(gemma, step_for(output), f'{{"v": {text}}}')
    ]
    assert found == admitted


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=6)
PATTERNS = [r"[A-C]{2}/\d{3}(-\w)?", r"(\d{1,3}\.){3}\d{0,3}", r'[^"\]]{2,}\\"x{0}', r"a|1.\{2\}"]


@st.composite
def columns_and_values(draw, name="v", depth=2):
    scalars = {
        "integer": st.integers(),
        "number": st.floats(allow_nan=False, allow_infinity=False),
        "boolean": st.booleans(),
        "date": st.dates().map(str),
        "string": TEXTS,
    }
    kind = draw(st.sampled_from([*scalars, "enum", "pattern", "array", "object"]))
    constraints = {"nullable": draw(st.booleans())}
    if kind == "enum":
        constraints["enum"] = tuple(draw(st.lists(TEXTS.filter(bool), min_size=1, unique=True)))
        kind, value = "string", draw(st.sampled_from(constraints["enum"]))
    elif kind == "pattern":
        constraints["pattern"] = pattern = portable_pattern(draw(st.sampled_from(PATTERNS)))
        printable = st.characters(min_codepoint=32, max_codepoint=126)
        kind, value = "string", draw(st.from_regex(pattern, fullmatch=True, alphabet=printable))
    elif kind == "array" and depth:
        constraints["items"], item = draw(columns_and_values("", depth - 1))
        value = [item] * draw(st.integers(0, 2))
    elif kind == "object" and depth:
        fields = dict(draw(columns_and_values(field, depth - 1)) for field in ("a", "b2"))
        constraints["fields"] = tuple(fields)
        value = {field.name: item for field, item in fields.items()}
    else:
        kind = kind if kind in scalars else "string"
        value = draw(scalars[kind])
    is_null = constraints["nullable"] and draw(st.booleans())
    return Column(name, kind, **constraints), None if is_null else value


@settings(max_examples=150)
@given(columns_and_values())
def test_every_good_answer_can_be_written(gemma, case):
    output, value = case
    assert admits(gemma, step_for(output), json.dumps({"v": value}, ensure_ascii=False))
