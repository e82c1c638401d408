"""Each case adds steps to a valid spec, and marks with ¦ where its error must point."""

import pytest

from tests.support.project import rowpact

SPEC = """\
name: job
input:
  id: {type: string, key: true}
  text: string
  tags: {type: array, items: string}
  box: {type: object, fields: {size: integer, note: {type: string, nullable: true}}}
steps:
  - {name: ask, prompt: "{{ text }}", output: {mood: {type: string, enum: [good, bad]}}}
STEPS
targets:
  local:
    platform: beam
    source: {type: jsonl, path: in.jsonl}
    sink: {type: jsonl, path: out/x}
    model: {engine: openai, base_url: "http://127.0.0.1:9/v1", name: m}
"""
FILES = {
    "f.py": "open('ran', 'w')\ndef clean(row): ...\nasync def later(row): ...\n",
    "broken.py": "def clean(row:\n",
    "sibling.py": "import f\ndef clean(row): ...\n",
    "late.py": "def clean(row):\n    from f import clean\n",
    "relative.py": "from . import f\ndef clean(row): ...\n",
}
EACH = "{name: each, explode: tags, into: tag}"


def prompt(text):
    return f'{{name: b, prompt: ¦"{text}", output: {{b: string}}}}'


def python(function):
    return f'{{name: b, python: ¦"{function}", output: {{b: string}}}}'


CASES = [
    (["¦{name: b, split: text, into: p}"], "either `characters` or `tokens`"),
    (["{name: b, ¦splitt: text, into: p, characters: 9}"], "did you mean `split`?"),
    (["{name: b, split: text, into: p, characters: 9, overlap: ¦5}"], "at most half"),
    (["{name: b, split: text, into: p, ¦tokens: 99}"], "add `tokenizer: hf://org/model`"),
    (["{name: b, split: ¦tags, into: p, characters: 9}"], "takes a column of type string"),
    (["{name: b, split: ¦id, into: p, characters: 9}"], "is a key"),
    (["{name: b, split: text, ¦into: mood, characters: 9}"], "already has a column `mood`"),
    (["{name: b, explode: ¦tag, into: p}"], "did you mean `tags`?"),
    (["{name: b, explode: tags, into: p, ¦when: {mood: good}}"], "unknown key `when`"),
    (["{name: b, ¦collect: {all: mood}}"], "put a `split` or an `explode` first"),
    ([EACH, "{name: b, collect: {all: ¦tag.size}}"], "is not an object"),
    ([EACH, prompt("{{ tags }}")], "unknown column `tags`"),
    ([EACH, "{name: c, collect: {all: tag}}", prompt("{{ tag }}")], "unknown column `tag`"),
    (["{name: b, keep: {box.size: {¦at_lest: 3}}}"], "did you mean `at_least`?"),
    (["{name: b, keep: {box.size: ¦{above: many}}}"], "size must be"),
    (["{name: b, keep: {¦box.sise: 3}}"], "did you mean `size`?"),
    (["{name: b, keep: {text: {¦below: b}}}"], "is for numbers, dates and timestamps"),
    (["{name: b, keep: {mood: ¦{not: fine}}}"], "must be one of good, bad"),
    (["{name: b, keep: {tags: ¦a}}"], "`keep` cannot compare the array"),
    (["{name: b, keep: {text: ¦{is_null: maybe}}}"], "is_null must be"),
    ([prompt("{{ box.note }}")], "write {{ box.note | default('none') }}"),
    ([prompt("{{ tags.size }}")], "`explode` it"),
    ([prompt("{{ text | join(', ') }}")], "`join` takes an array"),
    ([prompt("{{ tags | join }}")], "`join` takes the quoted text"),
    ([python("f.py")], "write the file and its function"),
    ([python("f.py:claen")], "did you mean `clean`?"),
    ([python("f.py:later")], "is async"),
    ([python("g.py:clean")], "cannot read g.py"),
    ([python("../f.py:clean")], "not a path within the project"),
    ([python("broken.py:clean")], "is not valid Python"),
    ([python("relative.py:clean")], "ships alone"),
    ([python("sibling.py:clean")], "cannot import f.py"),
    ([python("late.py:clean")], "late.py ships alone"),
    (["{name: b, python: 'f.py:clean', uses: ¦[txt], output: {b: string}}"], "mean `text`?"),
    (
        ["{name: b, python: 'f.py:clean', requirements: [¦-r x], output: {b: string}}"],
        "is not a requirement",
    ),
]


def write(folder, steps, *replaced):
    text = SPEC.replace("STEPS", "\n".join(f"  - {step}" for step in steps))
    text = text.replace(*replaced) if replaced else text
    (folder / "specs").mkdir()
    for name, content in (FILES | {"specs/job.yaml": text.replace("¦", "")}).items():
        (folder / name).write_text(content)
    lines = text.partition("¦")[0].split("\n")
    return f"specs/job.yaml:{len(lines)}:{len(lines[-1]) + 1}: "


@pytest.mark.parametrize(("steps", "message"), CASES, ids=[message for _, message in CASES])
def test_the_one_error_points_at_its_cause(tmp_path, steps, message):
    position = write(tmp_path, steps)
    (error,) = rowpact(tmp_path, "validate").stderr.splitlines()
    assert error.startswith(position) and message in error


def test_a_sink_drops_only_columns_that_it_has(tmp_path):
    position = write(tmp_path, [EACH], "out/x}", "out/x, drop: ¦[tags]}")
    assert rowpact(tmp_path, "validate").stderr.startswith(f"{position}the output has no column")


def test_validate_and_generate_do_not_run_the_projects_python(tmp_path):
    write(tmp_path, [python("f.py:clean")])
    assert [rowpact(tmp_path, command).exit_code for command in ("validate", "generate")] == [0, 0]
    assert not list(tmp_path.rglob("ran"))
