"""What `validate` knows of a model from its name agrees with KerasHub and with the engine."""

import json
import re
from copy import deepcopy

import pytest

from rowpact.platforms.beam.sizing import billions
from rowpact.platforms.beam.spec.engines import KerasEngine
from rowpact.runtime.engines.keras.weights import GEMMAS, LLAMAS
from tests.dataflow.targets import on_dataflow
from tests.engine.tiny_models import keras_hub

ONE_ROW = "one row at a time"
UNBATCHED = {
    "Gemma3n": f"Gemma 3n {ONE_ROW}",
    "Gemma4": f"Gemma 4 {ONE_ROW}",
    "PaliGemma": "cannot run PaliGemma",
    "T5Gemma": "cannot run T5Gemma",
    "T5Gemma2": "cannot run T5Gemma",
    **dict.fromkeys(["Phi3", "GPT2", "GptOss", "OPT", "Bloom", "Falcon", "SmolLM3"], ONE_ROW),
    **dict.fromkeys(["Mixtral", "QwenMoe", "Qwen3Moe", "Qwen3_5", "Qwen3_5Moe"], ONE_ROW),
}
HUB_NAMES = {
    "hf://google/gemma-4-E2B-it": (5.1, f"Gemma 4 {ONE_ROW}"),
    "hf://google/gemma-4-26B-A4B-it": (26, f"Gemma 4 {ONE_ROW}"),
    "hf://google/gemma-3n-E4B-it": (7.85, f"Gemma 3n {ONE_ROW}"),
    "kaggle://keras/gemma4/keras/gemma4_instruct_4b/1": (7.9, f"Gemma 4 {ONE_ROW}"),
    "hf://google/gemma-3-4b-it": (4.3, None),
    "hf://google/medgemma-4b-it": (4.3, None),
    "hf://Qwen/Qwen3-8B": (8, None),
}


def presets(backbone):
    return getattr(keras_hub.models, backbone).presets


def problems(project, names, gpu):
    """What `validate` says of each preset, with a target for each."""
    target = on_dataflow(project, **gpu)
    model = {"engine": "keras", "token_secret": "projects/my-project/secrets/token"}
    project.spec["targets"] = {
        f"t{number}": deepcopy(target)
        | {"sink": {"type": "jsonl", "path": f"gs://a-bucket/out{number}"}}
        | {"model": model | {"preset": name}}
        for number, name in enumerate(names)
    }
    found = json.loads(project.cli("validate", "--json").stdout)["diagnostics"]
    lines = (project.root / "specs/job.yaml").read_text().splitlines()
    return {
        lines[problem["line"] - 1].split("preset: ")[1]: problem
        for problem in found
        if problem["message"].startswith("the keras engine")
    }


def test_every_preset_that_is_not_batched_is_named(project):
    gemmas = {name for name in dir(keras_hub.models) if re.fullmatch(r"\w*Gemma\w*Backbone", name)}
    assert gemmas <= GEMMAS | {f"{family}Backbone" for family in UNBATCHED}
    expected = {name: message for name, (_, message) in HUB_NAMES.items()}
    for backbone in GEMMAS | LLAMAS:
        expected |= {name: ONE_ROW if "int8" in name else None for name in presets(backbone)}
    for family, message in UNBATCHED.items():
        for name in presets(f"{family}Backbone"):
            expected[name] = "cannot run" if name.endswith("assistant") else message

    found = problems(project, expected, {"gpu": "nvidia-l4"})
    assert set(found) == {name for name, message in expected.items() if message}
    for name, problem in found.items():
        assert expected[name] in problem["message"]
        assert problem["warning"] == (ONE_ROW in expected[name])
    assert not problems(project, ["gemma4_instruct_2b"], {})


def test_sizes():
    expected = {name: size for name, (size, _) in HUB_NAMES.items()}
    for backbone in ("Gemma3nBackbone", "Gemma4Backbone"):
        for name, preset in presets(backbone).items():
            if not name.endswith("assistant"):
                expected[name] = preset["metadata"]["params"] / 1e9
    found = {name: billions(KerasEngine(engine="keras", preset=name)) for name in expected}
    assert found == pytest.approx(expected, rel=0.01)
