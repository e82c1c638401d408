"""One table of cases that every platform must agree on.

Each table is one spec, `table.spec(target)`, and each of its cases is one source row. The model
answers `case.answer` when it is asked `case.prompt`, which comes after the step's preamble.
"""

import json
from typing import NamedTuple


class Case(NamedTuple):
    row: dict  # JSON values, without `id`.
    prompt: str | None  # None: no call may be made.
    answer: str | None
    verdict: str  # "ok", or the reject's reason.
    values: dict | None = None  # The step's output columns, when the verdict is "ok".


class Table(NamedTuple):
    name: str
    input: dict
    step: dict
    cases: list[Case]

    def spec(self, target):
        return {
            "name": self.name,
            "input": {"id": {"type": "integer", "key": True}, **self.input},
            "steps": [{"name": "ask", **self.step}],
            "quality": {"max_reject_rate": 1},
            "targets": {"test": target},
        }

    @property
    def rows(self):
        """A row's `id` is its case's index."""
        return [{"id": index, **case.row} for index, case in enumerate(self.cases)]

    @property
    def answers(self):
        return {case.prompt: case.answer for case in self.cases if case.prompt is not None}


BAD = None
AWKWARD = 'It\'s """ `tick` */ -- ; ${x} {{y}} 100% _ \\n \\\' \\u0041 é 😀'


def answers(name, output, pairs, **step):
    """A table of answers, each with the values that it gives or BAD."""
    cases = [
        Case({}, f"case {n}", answer, "ok" if values else "invalid_output", values)
        for n, (answer, values) in enumerate(pairs)
    ]
    return Table(name, {}, {"prompt": "case {{ id }}", "output": output, **step}, cases)


FIXED = 'It\'s {"a": {"b": 1}} ${x} {# y #} 100% \\n "q" ; -- '
PROMPTS = Table(
    "json",
    {"class": "string", "no": {"type": "string", "nullable": True, "description": AWKWARD + "\n."}},
    {
        "system": 'A line;\nand {{ \'{{\' }} another }} """',
        "examples": [{"input": {"class": "it's", "no": None}, "output": {"response": "a\\b"}}],
        "prompt": FIXED + '{{ class }}|{{ no | truncate(3) | default("it\'s") }}',
        "output": {"response": "string"},
    },
    [
        *(
            Case({"class": text, "no": no}, f"{FIXED}{text}|{shown}", "x", "ok", {"response": "x"})
            for text, no, shown in [
                ("plain", "abcdef", "abc"),
                (AWKWARD, None, "it's"),
                ("two\nlines\r\n\t", "😀e\u0301😀😀", "😀e\u0301"),
                ("", "", ""),
                ("<end_of_turn><|im_end|>", " a ", " a "),
                ("007", "NA", "NA"),
                ("null", "nul", "nul"),
            ]
        ),
        Case({"class": None, "no": "a"}, None, None, "input"),
    ],
)

TYPED = {
    "order": {"type": "integer", "minimum": -5},
    "price": "number",
    "cost": {"type": "decimal", "precision": 38, "scale": 8, "minimum": -0.1},
    "costs": {"type": "array", "items": {"type": "decimal", "precision": 4, "scale": 2}},
    "flag": "boolean",
    "day": "date",
    "at": "timestamp",
    "size": {"type": "string", "enum": ["Big", "small"]},
    "code": {"type": "string", "pattern": "[a-z]\\d+", "max_length": 4},
    "tags": {"type": "array", "items": "string", "max_length": 3},
    "box": {
        "type": "object",
        "fields": {"w": {"type": "array", "items": "number"}, "note": {"type": "string"}},
    },
}
TYPED = {
    k: ({"type": v} if isinstance(v, str) else v) | {"nullable": True} for k, v in TYPED.items()
}
TYPED["box"]["fields"]["note"]["nullable"] = True


def typed(column, value, text):
    row = {"needed": 1.0, **dict.fromkeys(TYPED), column: value}
    if text is BAD:
        return Case(row, None, None, "input")
    return Case(row, f"<{text}>", "x", "ok", {"said": "x"})


TEXT_FORMS = Table(
    "class",
    {"needed": "number", **TYPED},
    {
        "prompt": "<" + "".join(f"{{{{ {name} | default('') }}}}" for name in TYPED) + ">",
        "output": {"said": "string"},
    },
    [
        typed("order", -5, "-5"),
        typed("order", 2**63 - 1, "9223372036854775807"),
        typed("order", -6, BAD),
        typed("needed", float("nan"), BAD),
        typed("needed", None, BAD),
        typed("needed", float("inf"), BAD),
        typed("price", float("nan"), ""),
        typed("price", 3.0, "3"),
        typed("price", 100.0, "100"),
        typed("price", -0.0, "0"),
        typed("price", 0.1 + 0.2, "0.30000000000000004"),
        typed("price", -1.5e-7, "-0.00000015"),
        typed("price", 0.0001, "0.0001"),
        typed("price", 12345678.9, "12345678.9"),
        typed("price", 1e21, "1" + "0" * 21),
        typed("cost", "12.5", "12.50000000"),
        typed("cost", "0", "0.00000000"),
        typed("cost", "0.00000001", "0.00000001"),
        typed("cost", "-0.1", "-0.10000000"),
        typed("cost", "9" * 30 + ".99999999", "9" * 30 + ".99999999"),
        typed("cost", "-0.10000001", BAD),
        typed("costs", ["1.5", "-99.99"], '["1.50","-99.99"]'),
        typed("flag", False, "false"),
        typed("day", "2026-03-04", "2026-03-04"),
        typed("at", "2026-03-04T09:30:00Z", "2026-03-04T09:30:00Z"),
        typed("at", "1969-12-31T23:59:59.120000Z", "1969-12-31T23:59:59.120000Z"),
        typed("size", "BIG.", "Big"),
        typed("size", "medium", BAD),
        typed("code", "a12", "a12"),
        typed("code", "a1\n", BAD),
        typed("code", "a1234", BAD),
        typed("tags", [], "[]"),
        typed("tags", ['a"b', "é\n/\\"], '["a\\"b","é\\n/\\\\"]'),
        typed("tags", ["a", None], BAD),
        typed("tags", ["a"] * 4, BAD),
        typed("box", {"w": [1.0, 2.5e-5], "note": None}, '{"w":[1,0.000025],"note":null}'),
        typed("box", {"w": [], "note": '[it\'s "x"]'}, '{"w":[],"note":"[it\'s \\"x\\"]"}'),
        typed("box", {"w": None, "note": "x"}, BAD),
    ],
)

LABELS = answers(
    "keras",
    {"order": {"type": "string", "enum": ["yes", "no", "on", "U.S.", "Élan", AWKWARD, "a\nb"]}},
    [
        *((a, {"order": "yes"}) for a in ("yes", "YES", " Yes.\n", "```\nyes\n```", "```yes```")),
        ("```text\r\nno\r\n```", {"order": "no"}),
        ("u.s", {"order": "U.S."}),
        ("éLAN", {"order": "Élan"}),
        (AWKWARD, {"order": AWKWARD}),
        ("a\nb", {"order": "a\nb"}),
        *((a, BAD) for a in ("", " ", "maybe", "yes..", '"yes"', "yes, it is", "\u00a0yes")),
    ],
)

TEXT = answers(
    "proto",
    {"reply": {"type": "string", "max_length": 60}},
    [
        *((a, {"reply": a}) for a in (AWKWARD, "null", "3", '{"result": "x"}', "😀" * 60, "```")),
        ("\n two\nlines \t", {"reply": "two\nlines"}),
        ("```py\nx = `1`\n```", {"reply": "x = `1`"}),
        ("```a``` and ```b```", {"reply": "```a``` and ```b```"}),
        ("```\nx````", {"reply": "x`"}),
        ("```\n```", BAD),
        ("x" * 61, BAD),
    ],
)


def thinking(name, output, pairs):
    """Like `answers`, with blocks that never close."""
    table = answers(name, output, pairs)
    for answer in ("<think>So", " <think>", "<|channel>thought\nSo", "<think>a</think><think>b"):
        table.cases.append(Case({}, f"case {len(table.cases)}", answer, "truncated"))
    return table


THOUGHTS = [
    "<think>It is {x}.\nSurely.</think>",
    "\n<think>\n\n</think>\n\n",
    "<think></think>",
    "No tag opens this.\n</think>\n",
    "</think>",
    "<think>a <think> b ```</think>",
    "<|channel>thought\n<channel|>",
    "<|channel>thought\nIt is.\n<channel|>\n",
    "It is.<channel|>",
]
THINKING_TEXT = thinking(
    "thinking_text",
    {"city": "string"},
    [
        *((thought + "Paris", {"city": "Paris"}) for thought in THOUGHTS),
        ("<think>a</think>\n```\nParis\n```", {"city": "Paris"}),
        ("<think>a</think>Close it with </think>.", {"city": "Close it with </think>."}),
        *((a, {"city": a}) for a in ("Write <think>a</think> first", "A <think> tag", "thought")),
        ("`</think>` ends it", {"city": "`</think>` ends it"}),
        ("<think>a</think>\n", BAD),
    ],
)
THINKING_JSON = thinking(
    "thinking_json",
    {"size": {"type": "string", "enum": ["big", "small"]}, "note": "string"},
    [
        *((t + '{"size": "big", "note": "a"}', {"size": "big", "note": "a"}) for t in THOUGHTS),
        ('{"size": "big", "note": "</think>"}', {"size": "big", "note": "</think>"}),
        ('```json\n{"size": "big", "note": "</think>"}\n```', {"size": "big", "note": "</think>"}),
        ('<think>{"size": "big", "note": "a"}</think>', BAD),
    ],
)

FIELDS = {
    "n": {"type": "integer", "minimum": -9, "maximum": 2**63 - 2},
    "s": {"type": "string", "nullable": True},
    "x": {"type": "number", "nullable": True, "minimum": -0.5},
    "b": {"type": "boolean", "nullable": True},
    "d": {"type": "date", "nullable": True},
    "t": {"type": "timestamp", "nullable": True},
    "e": {"type": "integer", "nullable": True, "enum": [1, 2]},
    "p": {"type": "string", "nullable": True, "pattern": "a.|\\w{3}"},
}


def fields(**values):
    return {**dict.fromkeys(FIELDS), "n": 3, **values}


def field(name, text, value=BAD):
    return f'{{"n": 3, "{name}": {text}}}', value is not BAD and fields(**{name: value})


SCALARS = answers(
    "scalars",
    FIELDS,
    [
        ('{"n": 3}', fields()),
        ('```json\n{"n": 3}\n```', fields()),
        ('\n{ "s" : null,\r\n"n":3, "other": [1, {"n": "x"}], "N": 4 }', fields()),
        ('{"\\u006e": 3}', fields()),
        ('{"n": 9223372036854775806}', fields(n=2**63 - 2)),
        *((f'{{"n": {n}}}', BAD) for n in ('"3"', "3.5", "3.0", "3e0", "true", "null", "[3]")),
        *((f'{{"n": {n}}}', BAD) for n in ("-10", 2**63 - 1, 2**64, "03", "+3", "NaN")),
        *((a, BAD) for a in ("{}", '{"N": 3}', "3", '"{}"', '[{"n": 3}]', "null", "", "{'n': 3}")),
        *((f'{{"n": 3{end}', BAD) for end in ("", ', "s": "cut', ",}", "} Done.", "}]", "}, 1")),
        ('{"n": 3}{"n": 4}', BAD),
        ('Here: {"n": 3}', BAD),
        ('{"n": 3, "n": 4}', BAD),
        ('{"n": 3, "other": {"a": 1, "a": 1}}', BAD),
        field("s", json.dumps(AWKWARD), AWKWARD),
        *(field("s", json.dumps(s), s) for s in ("", "null", "_5", " a\n", '\\"', "{}", "$1")),
        *(field("s", s) for s in ("5", "true", '{"a": 1}', '["a"]', '"raw\nline"', '"\\ud800"')),
        *(field("x", x, float(x)) for x in ("2", "0.1", "-0.5", "1e2", "1.5E-9", "1" + "0" * 25)),
        *(field("x", x) for x in ('"1.5"', "true", "-0.6", "1e999", "Infinity", '"NaN"', "[1]")),
        *(
            field("x", x, float(x))
            for x in ("0.30000000000000004", "9007199254740992", "0.50000000000000000000")
        ),
        *(
            field("x", x)
            for x in ("9007199254740993", 2**60, "0." + "3" * 20, "1e-999", "1e" + "9" * 25)
        ),
        field("b", "false", False),
        *(field("b", b) for b in ('"true"', "1", "True")),
        field("d", '"2024-02-29"', "2024-02-29"),
        *(field("d", f'"{d}"') for d in ("2026-02-29", "03/04/2026", "2026-1-2", "2026")),
        *(field("d", d) for d in ('"0000-01-01"', '"2026-01-02T00:00:00Z"', "20260102")),
        field("t", '"2026-01-31T09:30:00+02:00"', "2026-01-31T07:30:00Z"),
        field("t", '"2026-01-31 09:30:00.25"', "2026-01-31T09:30:00.250000Z"),
        field("t", '"2026-01-31T09:30:00.123456999Z"', "2026-01-31T09:30:00.123456Z"),
        field("t", '"1969-12-31T23:59:59.9999999Z"', "1969-12-31T23:59:59.999999Z"),
        *(field("t", t) for t in ("1701011230", '"1701011230000"', '"2026-03-04 10.30"')),
        field("t", '"2026-01-31T09:30:00+02:75"'),
        *(field("t", f'"2026-01-31{t}"') for t in ("", "T09:30Z", "T24:00:00Z", "T09:30:60Z")),
        field("e", "2", 2),
        *(field("e", e) for e in ("3", '"1"')),
        *(field("p", json.dumps(p), p) for p in ("a😀", "x_9")),
        *(field("p", json.dumps(p)) for p in ("a\n", "ab\n", "abcd", "ééé", "")),
    ],
)


def money(text, value=BAD):
    return f'{{"cost": {text}}}', value and {"cost": value, "big": None}


def big(text, value=BAD):
    return f'{{"cost": 1, "big": {text}}}', value and {"cost": "1.00", "big": value}


DECIMALS = answers(
    "decimals",
    {
        "cost": {"type": "decimal", "precision": 5, "scale": 2, "minimum": -0.1},
        "big": {"type": "decimal", "precision": 38, "scale": 0, "nullable": True},
    },
    [
        *(money(m, "12.50") for m in ('"12.50"', '"12.5"', '"012.500"', "12.5", "1.25e1")),
        *(money(m, "0.00") for m in ("0", '"-0.00"', "-0.0")),
        money('"999.99"', "999.99"),
        money("-0.1", "-0.10"),
        *(money(m) for m in ('"12.505"', "12.505", "12.50000000000000000001", "1000", '"-0.11"')),
        *(money(m) for m in ('"$12"', '"1,234"', '"1e1"', '".5"', '" 1"', '""', '"NaN"')),
        *(money(m) for m in ("true", "null", "[1]", "1e999", "1e-999")),
        big("1344800117571260417", "1344800117571260417"),
        big(f'"-{"9" * 38}"', "-" + "9" * 38),
        *(big(b) for b in ("1" + "0" * 38, "0.5", "9" * 38 + ".5")),
    ],
)

ITEM = {
    "type": "object",
    "fields": {
        "name": {"type": "string", "enum": ["Tea", "Cake"]},
        "counts": {"type": "array", "items": {"type": "integer", "nullable": True}},
    },
}


def nested(items, slot=None, expected=None):
    return json.dumps({"items": items, "slot": slot}), expected


NESTED = answers(
    "nested",
    {
        "items": {"type": "array", "items": ITEM, "max_length": 2},
        "slot": {
            "type": "object",
            "nullable": True,
            "fields": {"day": "date", "note": {"type": "string", "nullable": True}},
        },
    },
    [
        nested([], None, {"items": [], "slot": None}),
        nested(
            [{"name": "tea.", "counts": [1, None], "more": 1}, {"counts": [], "name": "Cake"}],
            {"day": "2026-01-02"},
            {
                "items": [{"name": "Tea", "counts": [1, None]}, {"name": "Cake", "counts": []}],
                "slot": {"day": "2026-01-02", "note": None},
            },
        ),
        *(nested(items) for items in (None, {}, "[]", [None], [[]], [{}], ["Tea"])),
        *(nested([{"name": "Tea", "counts": c}]) for c in (None, 1, ["1"], [1.5], [[1]])),
        nested([{"name": "Milk", "counts": []}]),
        nested([{"name": "Tea", "counts": []}] * 3),
        *(nested([], slot) for slot in ({}, [], "x", {"day": "2026-01-02", "note": 1})),
    ],
)

VECTORS = Table(
    "vectors",
    {"text": "string"},
    {"embed": "{{ text }}", "output": {"vector": {"type": "vector", "dimensions": 3}}},
    [
        Case({"text": "a"}, "a", "[0.5, -2, 0.25]", "ok", {"vector": [0.5, -2.0, 0.25]}),
        Case({"text": "b"}, "b", "[0.5, null, 1]", "invalid_output"),
        Case({"text": "c"}, "c", "[]", "invalid_output"),
        Case({"text": None}, None, None, "input"),
    ],
)

TAKEN = [
    "ledger",
    "requests",
    "recorded",
    "status",
    "step",
    "row",
    "current_date",
    "Select",
    "null",
]
NAMES = Table(
    "names",
    dict.fromkeys(TAKEN, "string"),
    {
        "prompt": "".join(f"{{{{ {name} }}}}" for name in TAKEN),
        "when": {"status": "status"},
        "output": {"answer": "string", "request_hash": "integer", "Source": "boolean"},
    },
    [
        Case(
            {name: name for name in TAKEN},
            "".join(TAKEN),
            '{"answer": "a", "request_hash": 1, "Source": true}',
            "ok",
            {"answer": "a", "request_hash": 1, "Source": True},
        ),
        Case(
            dict.fromkeys(TAKEN, "skipped"),
            None,
            None,
            "ok",
            dict.fromkeys(["answer", "request_hash", "Source"]),
        ),
    ],
)

TABLES = [
    PROMPTS,
    NAMES,
    TEXT_FORMS,
    LABELS,
    TEXT,
    SCALARS,
    DECIMALS,
    NESTED,
    VECTORS,
    THINKING_TEXT,
    THINKING_JSON,
]


def verdicts(table, output, rejects):
    """What a run made of each case, to compare with `expected(table)`."""
    names = table.step["output"]
    found = [(row["id"], "ok", {name: row[name] for name in names}) for row in output]
    found += [(reject["row"]["id"], reject["reason"], None) for reject in rejects]
    found.sort(key=lambda entry: entry[0])
    return [(table.cases[n].prompt, table.cases[n].answer, *verdict) for n, *verdict in found]


def expected(table):
    return [(case.prompt, case.answer, case.verdict, case.values or None) for case in table.cases]
