"""Jobs whose steps change the number of rows. Every platform that has their steps must agree.

Each table is one spec, `table.spec(target)`, with its `files` written into the project. The model
gives `table.answers[prompt]`, where the prompt comes after the step's preamble, and a run must ask
exactly those prompts. Then `outcome(output, rejects)` must equal `expected(table)`.
"""

import json
from typing import NamedTuple


class Table(NamedTuple):
    name: str
    input: dict  # Without `id`, which is the key.
    steps: list[dict]
    rows: list[dict]
    answers: dict[str, str]
    output: list[dict]
    rejects: list[tuple]  # The step, the reason and the stored `row`.
    dropped: int = 0
    drop: tuple[str, ...] = ()
    files: tuple[tuple[str, str], ...] = ()  # Each path from the project's root, and its text.

    @property
    def runs_in_sql(self):
        return not any("split" in step or "python" in step for step in self.steps)

    def spec(self, target):
        sink = target["sink"] | ({"drop": list(self.drop)} if self.drop else {})
        return {
            "name": self.name,
            "input": {"id": {"type": "integer", "key": True}, **self.input},
            "steps": self.steps,
            "quality": {"max_reject_rate": 1},
            "targets": {"test": target | {"sink": sink}},
        }

    def write_files(self, root):
        for path, text in self.files:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)


def array(items, **keys):
    return {"type": "array", "items": items, **keys}


def nullable(kind, **keys):
    return {"type": kind, "nullable": True, **keys}


def ask(name, prompt, output="string", **keys):
    return {"name": name, "prompt": prompt, "output": {name: output}, **keys}


def risks(*pairs):
    return json.dumps({"risks": [{"title": title, "severity": n} for title, n in pairs]})


RISK = {"type": "object", "fields": {"title": "string", "severity": "integer"}}
SIZE = {"type": "string", "enum": ["small", "large"]}

# An item is a row. A null item is one too, and a row with no items is dropped.
EXPLODED = Table(
    "exploded",
    {"note": "string", "tags": array(nullable("string"), nullable=True)},
    [
        {"name": "each", "explode": "tags", "into": "tag"},
        ask("size", "{{ tag_index }}: {{ tag | default('none') }}", SIZE),
    ],
    rows=[
        {"id": 1, "note": "a", "tags": ["ant", "whale", "ant"]},
        {"id": 2, "note": "b", "tags": []},
        {"id": 3, "note": "c", "tags": None},
        {"id": 4, "note": "d", "tags": ["ant", None]},
    ],
    answers={"0: ant": "small", "1: whale": "large", "2: ant": "small", "1: none": "so-so"},
    output=[
        {"id": 1, "note": "a", "tag": "ant", "tag_index": 0, "size": "small"},
        {"id": 1, "note": "a", "tag": "whale", "tag_index": 1, "size": "large"},
        {"id": 1, "note": "a", "tag": "ant", "tag_index": 2, "size": "small"},
        {"id": 4, "note": "d", "tag": "ant", "tag_index": 0, "size": "small"},
    ],
    rejects=[("size", "invalid_output", {"id": 4, "note": "d", "tag": None, "tag_index": 1})],
    dropped=2,
)

# Two levels of pieces come back in order. More than ten show that the order is by number.
COLLECTED = Table(
    "collected",
    {"text": "string", "parts": array("string")},
    [
        {"name": "each_part", "explode": "parts", "into": "part"},
        ask("risks", "Read {{ part }}", array(RISK)),
        {"name": "each_risk", "explode": "risks", "into": "risk"},
        {"name": "serious", "keep": {"risk.severity": {"at_least": 3}}},
        {"name": "together", "collect": {"titles": "risk.title", "places": "part_index"}},
        ask("brief", "{{ text }}: {{ titles | join('\\n') }}."),
    ],
    rows=[
        {"id": 1, "text": "one", "parts": ["b", "none", "a"]},
        {"id": 2, "text": "two", "parts": []},
        {"id": 3, "text": "three", "parts": ["mild"]},
        {"id": 4, "text": "four", "parts": ["a", "bad"]},
        {"id": 5, "text": "five", "parts": ["many"]},
    ],
    answers={
        "Read a": risks(("a1", 3)),
        "Read b": risks(("b1", 5), ("b2", 2), ("b3", 4)),
        "Read none": risks(),
        "Read mild": risks(("m", 1)),
        "Read bad": "no JSON",
        "Read many": risks(*((letter, 3) for letter in "lkjihgfedcba")),
        "one: b1\nb3\na1.": "first",
        "two: .": "second",
        "three: .": "third",
        "five: " + "\n".join("lkjihgfedcba") + ".": "fifth",
    },
    output=[
        {"id": 1, "titles": ["b1", "b3", "a1"], "places": [0, 0, 2], "brief": "first"},
        {"id": 2, "titles": [], "places": [], "brief": "second"},
        {"id": 3, "titles": [], "places": [], "brief": "third"},
        {"id": 5, "titles": list("lkjihgfedcba"), "places": [0] * 12, "brief": "fifth"},
    ],
    rejects=[
        ("risks", "invalid_output", {"id": 4, "part": "bad", "part_index": 1}),
        ("together", "incomplete", {"id": 4, "text": "four"}),
    ],
    dropped=3,  # b2, m, and the part that has no risks.
    drop=("text", "parts"),
)

# Each condition is the `when` of one step, and `asked` lists the rows that meet it.
COMPARED_ROWS = [
    {"n": 9, "price": "9.50", "at": "2026-01-01T00:00:00Z", "box": {"day": "2026-03-01"}},
    {"n": 10, "price": "10.00", "at": "2026-01-01T00:00:00.500000Z", "box": {"day": None}},
    {"n": -1, "price": "-20.00", "at": "2025-12-31T23:59:59Z", "box": {"day": "2026-02-28"}},
    {"n": None, "price": None, "at": None, "box": None},
]
CONDITIONS = {
    "between": ({"n": {"above": -1, "at_most": 9}}, [0]),
    "other": ({"n": {"not": [9, 10]}}, [2, 3]),
    "known": ({"n": {"not": [None, 9]}}, [1, 2]),
    "cheap": ({"price": {"below": 10}}, [0, 2]),
    "later": ({"at": {"above": "2026-01-01T01:00:00+01:00"}}, [1]),
    "undated": ({"box.day": {"is_null": True}}, [1, 3]),
    "march": ({"box.day": {"at_least": "2026-03-01"}, "box": {"is_null": False}}, [0]),
    "listed": ({"box.day": ["2026-02-28", None]}, [1, 2, 3]),
}
COMPARED = Table(
    "compared",
    {
        "n": nullable("integer"),
        "price": nullable("decimal", precision=6, scale=2),
        "at": nullable("timestamp"),
        "box": nullable("object", fields={"day": nullable("date")}),
    },
    [ask(name, name + " {{ id }}", when=when) for name, (when, _) in CONDITIONS.items()],
    rows=[{"id": number, **row} for number, row in enumerate(COMPARED_ROWS)],
    answers={f"{name} {n}": "yes" for name, (_, asked) in CONDITIONS.items() for n in asked},
    output=[
        {"id": n} | {name: "yes" if n in asked else None for name, (_, asked) in CONDITIONS.items()}
        for n in range(len(COMPARED_ROWS))
    ],
    rejects=[],
    drop=("n", "price", "at", "box"),
)

# A `keep` before any piece drops whole rows, and lets a prompt use what can no longer be null.
JOINED = Table(
    "joined",
    {
        "who": nullable("object", fields={"name": "string", "tags": array(nullable("string"))}),
        "scores": array("number"),
        "found": array(RISK),
    },
    [
        {"name": "named", "keep": {"who.name": {"not": [None, "Bo"]}}},
        ask(
            "reply",
            "{{ who.name }}|{{ who.tags | join(', ') | truncate(6) }}|{{ scores | join('; ') }}"
            "|{{ found | join('') }}",
        ),
    ],
    rows=[
        {
            "id": 1,
            "who": {"name": "Al", "tags": ["it's", None, "long"]},
            "scores": [1.0, 0.00001],
            "found": [{"title": 'a "b"', "severity": 1}],
        },
        {"id": 2, "who": {"name": "Bo", "tags": []}, "scores": [], "found": []},
        {"id": 3, "who": None, "scores": [], "found": []},
        {"id": 4, "who": {"name": "Cy", "tags": []}, "scores": [], "found": []},
    ],
    answers={'Al|it\'s, |1; 0.00001|{"title":"a \\"b\\"","severity":1}': "A", "Cy|||": "C"},
    output=[{"id": 1, "reply": "A"}, {"id": 4, "reply": "C"}],
    rejects=[],
    dropped=2,
    drop=("who", "scores", "found"),
)

# What is made of a sensitive column is in neither the output nor the rejects.
SENSITIVE = Table(
    "sensitive",
    {"names": array("string", sensitive=True)},
    [
        {"name": "each", "explode": "names", "into": "person"},
        ask("size", "Size of {{ person }}", SIZE),
        {"name": "together", "collect": {"people": "person", "sizes": "size"}},
        ask("verdict", "{{ people | join('+') }}", SIZE),
    ],
    rows=[
        {"id": 1, "names": ["Ann", "Bob"]},
        {"id": 2, "names": ["Cat"]},
        {"id": 3, "names": ["Bob"]},
    ],
    answers={
        "Size of Ann": "small",
        "Size of Bob": "large",
        "Size of Cat": "Cat is tall",
        "Ann+Bob": "large",
        "Bob": "Bob is tall",
    },
    output=[{"id": 1, "sizes": ["small", "large"], "verdict": "large"}],
    rejects=[
        ("size", "invalid_output", {"id": 2, "person_index": 0}),
        ("together", "incomplete", {"id": 2}),
        ("verdict", "invalid_output", {"id": 3, "sizes": ["large"]}),
    ],
)

CLEAN = """
import re
from datetime import date


def strip_tags(row):
    if "<boom>" in row["html"]:
        raise ValueError("cannot parse")
    if "<odd>" in row["html"]:
        return {"body": 7, "day": None}
    return {"body": re.sub("<[^>]*>", "", row["html"]), "day": date(2026, 1, row["id"])}


def count_words(row):
    return len(row["piece"].split())
"""
SPLIT = Table(
    "split",
    {"html": "string"},
    [
        {
            "name": "clean",
            "python": "steps/clean.py:strip_tags",
            "output": {"body": "string", "day": "date"},
        },
        {"name": "pieces", "split": "body", "into": "piece", "characters": 24},
        {
            "name": "count",
            "python": "steps/clean.py:count_words",
            "uses": ["piece"],
            "when": {"piece_index": {"above": 0}},
            "output": {"words": "integer"},
        },
        ask("size", "{{ piece }}", SIZE),
    ],
    rows=[
        {"id": 1, "html": " <p>One.\n\nTwo is here. Three is longer still.</p>\n"},
        {"id": 2, "html": "<boom>"},
        {"id": 3, "html": "<odd>"},
        {"id": 4, "html": "<p> </p>"},
        {"id": 5, "html": "<b>寿司</b> 🍣"},
    ],
    answers={
        "One.": "small",
        "Two is here.": "small",
        "Three is longer still.": "large",
        "寿司 🍣": "tasty",
    },
    output=[
        {"id": 1, "day": "2026-01-01", "piece": piece, "piece_index": n, "words": w, "size": size}
        for n, (piece, w, size) in enumerate(
            [
                ("One.", None, "small"),
                ("Two is here.", 3, "small"),
                ("Three is longer still.", 4, "large"),
            ]
        )
    ],
    rejects=[
        ("clean", "python_error", {"id": 2, "html": "<boom>"}),
        ("clean", "invalid_output", {"id": 3, "html": "<odd>"}),
        (
            "size",
            "invalid_output",
            {"id": 5, "day": "2026-01-05", "piece": "寿司 🍣", "piece_index": 0, "words": None},
        ),
    ],
    dropped=1,
    drop=("html",),
    files=(("steps/clean.py", CLEAN),),
)

TABLES = [EXPLODED, COLLECTED, COMPARED, JOINED, SENSITIVE, SPLIT]


def outcome(output, rejects):
    """`output` and each reject's `row` hold JSON values."""
    return _sorted(output), _sorted((r["step"], r["reason"], r["row"]) for r in rejects)


def expected(table):
    return _sorted(table.output), _sorted(table.rejects)


def _sorted(items):
    return sorted(items, key=lambda item: json.dumps(item, sort_keys=True))
