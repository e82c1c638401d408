"""`examples: {file: ...}`."""

import pytest

from rowpact.cli.project import load_jobs

INLINE = [
    {"input": {"text": "Très bien, 007 🙂"}, "output": {"mood": "good", "stars": 5}},
    {"input": {"text": 'two\n"lines"'}, "output": {"mood": "no", "stars": None}},
]
FILES = {
    "nested.jsonl": (
        '{"input": {"text": "Tr\\u00e8s bien, 007 \\ud83d\\ude42"}, "output": {"mood": "good", "stars": 5}}\n'
        '{"input": {"text": "two\\n\\"lines\\""}, "output": {"mood": "no"}}'
    ),
    "flat.jsonl": (
        '\ufeff{"id": 1, "text": "Très bien, 007 🙂", "mood": "good", "stars": 5}\r\n\r\n'
        '{"text": "two\\n\\"lines\\"", "mood": "no", "stars": null}\r\n'
    ),
    "both.yaml": (
        "- {input: {text: 'Très bien, 007 🙂'}, output: {mood: good, stars: 5}}\n"
        '- text: |-\n    two\n    "lines"\n  mood: no\n'
    ),
    "plain.csv": 'text,mood,stars\n"Très bien, 007 🙂",good,5\n"two\n""lines""",no,\n',
    "excel.CSV": '\ufefftext;mood;stars\r\nTrès bien, 007 🙂;good;5\r\n"two\r\n""lines""";no;\r\n;;\r\n',
}


@pytest.fixture
def shown(project):
    project.step["output"] = {
        "mood": {"type": "string", "enum": ["good", "no"]},
        "stars": {"type": "integer", "nullable": True},
    }

    def validate(name, content):
        (project.root / name).write_bytes(content.encode())
        project.step["examples"] = {"file": name}
        return project.cli("validate")

    return validate


def task_of(project):
    (job,) = load_jobs([project.root / "specs"])
    return job.steps[0].task


@pytest.mark.parametrize("name", FILES)
def test_moving_examples_to_a_file_changes_no_request(project, shown, name):
    project.step["examples"] = INLINE
    assert project.cli("validate").exit_code == 0
    inline = task_of(project)
    result = shown(name, FILES[name])
    assert result.exit_code == 0, result.output
    assert task_of(project) == inline and len(inline.examples) == 2


GOOD = '{"text": "a", "mood": "good"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("e.jsonl", GOOD + '\n{"text": "a", "mood": "fine"}', "e.jsonl:3:1: mood must be one of"),
        ("e.jsonl", GOOD + '{"txt": "a", "mood": "no"}', "e.jsonl:2:1: unknown column `txt`; did"),
        ("e.jsonl", GOOD + '{"text": "a"}', "e.jsonl:2:1: mood is missing"),
        ("e.jsonl", GOOD + '{"text": "a",}', "e.jsonl:2:1: invalid JSON"),
        ("e.jsonl", '{"text": "a", "text": "b"}', "e.jsonl:1:1: this example repeats a key"),
        ("e.jsonl", f"[{GOOD[:-1]}]", "e.jsonl:1:1: an example maps columns to values"),
        ("e.jsonl", "[" * 100_000, "e.jsonl:1:1: invalid JSON"),
        ("e.jsonl", '{"inputs": {}, "output": {}}', "e.jsonl:1:1: unknown key `inputs`; did you"),
        ("e.jsonl", '{"text": "\\ud83d", "mood": "no"}', "e.jsonl:1:1: text is not valid Unicode"),
        ("e.jsonl", "\n", "e.jsonl has no examples"),
        ("e.yaml", "- input: {text: a}\n  output:\n    mood: bad", "e.yaml:3:11: mood must be one"),
        ("e.yaml", "text: a\nmood: no", "e.yaml:1:1: the file must be a list"),
        ("e.yaml", "- a: [", "invalid YAML"),
        ("e.csv", 'text,mood\n"a\nb",no\nc,bad', "e.csv:4:1: mood must be one of"),
        ("e.csv", "text,mood\na, b,no", "e.csv:2:1: this row has 3 fields, and the header has 2"),
        ("e.csv", 'text,mood\n"a,no\nb,no', "e.csv:2:1: invalid CSV"),
        ("e.csv", "text,text\na,b", "e.csv:1:1: the header repeats a column"),
        ("e.xlsx", "", "whose name ends with one of .jsonl"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_gives_the_file_and_the_line(shown, name, content, message):
    result = shown(name, content)
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ("examples.jsonl", "`examples` is a list, or `{file:"),
        ({"path": "e.jsonl"}, "`examples` is a list, or `{file:"),
        ({"file": "missing.jsonl"}, "cannot read missing.jsonl"),
        ({"file": "../e.jsonl"}, "is outside the project"),
    ],
)
def test_a_wrong_name_is_an_error_in_the_spec(project, stated, message):
    project.step["examples"] = stated
    (line,) = [line for line in project.cli("validate").output.splitlines() if message in line]
    assert line.startswith("specs/job.yaml:")
