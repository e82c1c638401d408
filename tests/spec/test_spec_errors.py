"""Each case changes a valid spec, and marks with ¦ where its error must point."""

import pytest

from tests.support.project import rowpact

VALID = """\
name: job
input:
  id: {type: string, key: true}
  text: string
steps:
  - name: classify
    prompt: "Review: {{ text }}"
    parameters: {max_tokens: 8}
    output:
      mood: {type: string, enum: [good, bad]}
targets:
  local:
    platform: beam
    source: {type: csv, path: data/in.csv}
    sink: {type: jsonl, path: out/x}
    model: {engine: keras, preset: gemma3_instruct_1b}
"""
SECOND_STEP = "  - name: reply\n    {}\n    output: {{reply: string}}\ntargets:"
CASES = [
    ("{max_tokens: 8}", "{¦tempreature: 0}", "did you mean `temperature`?"),
    ("{max_tokens: 8}", "{max_tokens: ¦many}", "must be a whole number, not `many`"),
    ("{max_tokens: 8}", "{max_tokens: ¦0}", "greater than or equal to 1"),
    ("{max_tokens: 8}", "{temperature: ¦nan}", "`temperature` must be"),
    ("{max_tokens: 8}", "{seed: 1, ¦seed: 2}", "`seed` is repeated"),
    ("key: true}", "description: short, ¦and sweet}", "quote text that has a comma"),
    ("name: job", "name: ¦My Job", "not a valid spec name"),
    ("name: job\n", "¦", "`name` is missing"),
    ("steps:", "¦stpes:", "did you mean `steps`?"),
    ("text: string", "text: ¦str", "did you mean `string`?"),
    ("text: string", "text: ¦", "`text` must be a mapping"),
    ("text: string", "text: string\n  ¦Text: string", "differ only in case"),
    ("text: string", "text: string\n  ¦my column: string", "not a valid name"),
    ("text: string", "text: {type: string, ¦minimum: 1}", "only for: integer, number, decimal"),
    ("text: string", "text: ¦array", "needs `items`"),
    ("text: string", "text: {type: integer, minimum: ¦5, maximum: 1}", "above `maximum`"),
    ("text: string", "text: {type: string, pattern: ¦'(?i)a'}", "differ between platforms"),
    ("text: string", "text: {type: string, pattern: ¦'a('}", "not a regular expression"),
    ("key: true}", "key: ¦true, nullable: true}", "a key cannot be nullable"),
    ("[good, bad]", "¦[good, Good.]", "differ only in case or a full stop"),
    ("[good, bad]", "[good, ¦null]", "`nullable: true`"),
    ("[good, bad]", "{file: ¦gone.yaml}", "cannot read gone.yaml"),
    ("[good, bad]", "{file: ¦../x.yaml}", "outside the project"),
    ("[good, bad]", "{file: ¦a document}", "write `enum: [file]`"),
    ("[good, bad]", "{file: ¦[a.yaml]}", "write one path"),
    ("[good, bad]", "{¦flie: labels.yaml}", "write `{file: labels.yaml}`"),
    ("[good, bad]", "{other: none, ¦file: labels.yaml}", "alone"),
    ("[good, bad]", "[¦labels.yaml]", "write `{file: labels.yaml}`"),
    ("[good, bad]", "{¦values: [good, bad]}", "`values` would be a label"),
    ("[good, bad]", "{good: happy, ¦pleased, bad: sad}", "quote a meaning that has a comma"),
    ("[good, bad]", "[¦good: happy]", "drop the `-`"),
    ("    prompt:", "    system: ¦prompts/system.md\n    prompt:", "{file: prompts/system.md}"),
    ("text: string", "text: ¦decimal", "needs `precision` and `scale`"),
    ("text: string", "text: ¦decimal(10,2)", "did you mean `decimal`?"),
    ("text: string", "text: {type: decimal, precision: 2, scale: ¦3}", "above `precision`"),
    ("text: string", "text: {type: decimal, precision: ¦39, scale: 0}", "equal to 38"),
    ("text: string", "text: {type: decimal, maximum: ¦9999999999999999.99}", "15 digits"),
    ("text: string", "text: {type: number, ¦scale: 2}", "only for: decimal"),
    ("in.csv}", "in.csv, timestamp_format: ¦epoch}", "epoch_seconds"),
    ("in.csv}", "in.csv, timestamp_format: ¦'%Y-%m-%d %I:%M'}", "add %p"),
    ("in.csv}", "in.csv, may_lack: ¦text}", "only if it is `nullable`"),
    ("in.csv}", "in.csv, header: false, columns: {text: ¦Body}}", "a column's number"),
    ("out/x}", "out/x, ¦escape_formulas: false}", "only a csv sink"),
    ("[good, bad]", "¦[]", "`enum` is empty"),
    ("[good, bad]}", "[good], ¦key: true}", "only a column of `input`"),
    ("      mood:", "      ¦text:", "`input` already has a column `text`"),
    ('"Review: {{ text }}"', '¦"{{ txet }}"', "did you mean `text`?"),
    ('"Review: {{ text }}"', '¦"{{ mood }}"', "unknown column `mood`"),
    ('"Review: {{ text }}"', '¦"{{ text | upper }}"', "unknown filter `upper`"),
    ('"Review: {{ text }}"', '¦"{{ text"', "cannot read `{{ text`"),
    ('"Review: {{ text }}"', "{¦{ text }}", "needs quotes"),
    ('"Review: {{ text }}"', "Review¦: x", "invalid YAML"),
    ('"Review: {{ text }}"', "{file: ¦gone.md}", "cannot read gone.md"),
    ('"Review: {{ text }}"', "{file: ¦../x.md}", "outside the project"),
    ("    prompt:", "    ¦promt:", "did you mean `prompt`?"),
    ("    prompt:", "    system: ¦'{{ text }}'\n    prompt:", "same for every row"),
    ("    prompt:", "    format: json\n    allow_truncated: ¦true\n    prompt:", "cannot be kept"),
    ("    prompt:", "    when: {¦txt: a}\n    prompt:", "did you mean `text`?"),
    (
        "    prompt:",
        "    examples: [{input: {text: a}, output: {mood: ¦fine}}]\n    prompt:",
        "must be one of good, bad",
    ),
    (
        "    prompt:",
        "    examples: [{¦input: {}, output: {mood: good}}]\n    prompt:",
        "text is missing",
    ),
    ("targets:", SECOND_STEP.format("prompt: '{{ text }}'\n    when: {mood: ¦sad}"), "one of"),
    ("platform: beam", "platform: ¦bream", "did you mean `beam`?"),
    ("  local:\n    platform: beam\n", "  ¦local:\n", "`platform` is missing"),
    ("type: csv", "type: ¦tsv", "did you mean `csv`?"),
    ("{type: csv, path: data/in.csv}", "{type: csv, ¦pth: a}", "did you mean `path`?"),
    ("in.csv}", "in.csv, columns: {¦txt: Body}}", "did you mean `text`?"),
    ("in.csv}", "in.csv, encoding: ¦klingon}", "unknown encoding"),
    ("in.csv}", "in.csv, date_format: ¦DD/MM/YYYY}", "strptime codes"),
    ("{type: csv, path: data/in.csv}", "{type: inline, rows: [¦{id: a}]}", "text is missing"),
    ("type: csv", "type: ¦text", "fills one column"),
    ("path: out/x", "path: ¦s3://bucket/x", "neither a local path nor gs://"),
    ("{type: jsonl, path: out/x}", "¦{type: jsonl, path: ./data}", "overlaps the source"),
    ("    model:", "    ledger: ¦out/x/ledger\n    model:", "separate folders"),
    ("{engine: keras, preset: gemma3_instruct_1b}", "¦{engine: keras}", "`preset` or `path`"),
    ("    model:", "    models: {¦clasify: {engine: keras, preset: a}}\n    model:", "`classify`?"),
    ("targets:\n", "targets:\n  dev: {extends: ¦locl}\n", "did you mean `local`?"),
    ("targets:\n", "targets:\n  dev: {extends: ¦dev}\n", "leads back here"),
    ("  text: string", "¦\ttext: string", "indent with spaces"),
    ("_1b}\n", "_1b}\n---\n¦name: other\n", "one spec"),
]


def validate(tmp_path, text):
    (tmp_path / "specs").mkdir(exist_ok=True)
    (tmp_path / "specs/job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return rowpact(tmp_path, "validate")


def test_the_unchanged_spec_is_valid(tmp_path):
    assert validate(tmp_path, VALID).exit_code == 0


@pytest.mark.parametrize(("old", "new", "message"), CASES)
def test_one_mistake_gives_one_error_at_its_position(tmp_path, old, new, message):
    before, after = VALID.replace(old, new, 1).split("¦")
    line, column = before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1
    result = validate(tmp_path, before + after)
    (error,) = result.output.splitlines()
    assert message in error
    if new != "text: ¦":  # YAML puts an empty value right after its colon.
        assert error.startswith(f"specs/job.yaml:{line}:{column}: ")
    assert result.exit_code == 2


def test_mistakes_of_every_kind_come_at_once(tmp_path):
    text = VALID.replace("max_tokens: 8", "tempreature: 0").replace("{{ text }}", "{{ txt }}")
    lines = validate(tmp_path, text.replace("type: csv", "type: cvs")).output.splitlines()
    assert [line.split(":")[1] for line in lines] == ["7", "8", "14"]


def test_a_column_that_may_be_null_needs_a_default(tmp_path):
    text = VALID.replace("    prompt:", "    when: {id: a}\n    prompt:")

    def with_step(step):
        return validate(tmp_path, text.replace("targets:", SECOND_STEP.format(step)))

    assert "`mood` can be null" in with_step("prompt: '{{ mood }}'").output
    assert with_step("prompt: \"{{ mood | default('-') }}\"").exit_code == 0
    assert with_step("prompt: '{{ mood }}'\n    when: {id: a}").exit_code == 0
    assert with_step("prompt: '{{ mood }}'\n    when: {mood: bad}").exit_code == 0


@pytest.mark.parametrize(
    "model",
    ['base_url: "http://me:sk-secret@host/v1"', 'base_url: "http://h", api_key_env: sk-secret'],
)
def test_a_key_in_the_spec_is_refused_and_not_echoed(tmp_path, model):
    text = VALID.replace("keras, preset: gemma3_instruct_1b", f"openai, name: m, {model}")
    result = validate(tmp_path, text)
    assert result.exit_code == 2
    assert "sk-secret" not in result.output


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "too large"),
        ("a: &a " + "x" * 10**6 + "\nb: [" + "*a, " * 100 + "]", "too large"),
        ("a: &a [*a]", "no anchor"),
        ("a: " + "[" * 100_000, "nested more than"),
        ("#" * 5 * 2**20, "over 4 MB"),
        ("", "a spec is a mapping"),
        ("- a list", "a spec is a mapping"),
        ("name: !!python/object:os.system {}", "`name`"),
        ("name: café".encode("cp1252"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_no_spec_is_refused(tmp_path, text, message):
    result = validate(tmp_path, text)
    assert (result.exit_code, message in result.output) == (2, True), result.output
