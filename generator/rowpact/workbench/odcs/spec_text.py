"""Write imported columns out as a spec to build on."""

from collections.abc import Iterator

from rowpact.workbench.odcs.importing import Imported
from rowpact.workbench.scaffold.names import snake_case, unused
from rowpact.workbench.yaml_text import block

SPEC = """\
name: {name}

input:
{columns}

# The step and the target are a starting point: replace them with your own.
steps:
  - name: describe
    prompt: "Describe this in one sentence: {{{{ {slot} }}}}"
    output:
      {output}: string

targets:
  local:
    platform: beam
{source}
    sink: {{type: jsonl, path: out/{name}}}
    model: {{engine: keras, preset: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}}
"""


def spec_text(imported: Imported) -> str:
    name = snake_case(imported.table, "job")
    full = {k: v if isinstance(v, dict) else {"type": v} for k, v in imported.columns.items()}
    text = min(
        full, key=lambda k: ("sensitive" in full[k], full[k]["type"] != "string", len(full[k]))
    )
    source = {"type": "parquet", "path": f"data/{name}.parquet"}
    return SPEC.format(
        name=name,
        columns=block(imported.columns, 2),
        slot=f"{text} | default('none')" if "nullable" in full[text] else text,
        output=unused("description", full),
        source=block(
            {"source": source | ({"columns": imported.renamed} if imported.renamed else {})}, 4
        ),
    )


def notes(imported: Imported) -> Iterator[str]:
    for name, reason in imported.left_out.items():
        yield f"{name} is left out: {reason}."
    for name, rules in imported.unchecked.items():
        yield f"{name} is read, but a run does not check its {', '.join(rules)}."
    for name, column in imported.columns.items():
        if isinstance(column, dict) and "sensitive" in column:
            yield f"{name} is classified, so it is `sensitive` and stays out of the output."
