"""Image columns from a spec's first check to a run's last file."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from rowpact.runtime.core.asking import Call
from rowpact.runtime.io.images import prepared
from tests.dataflow.targets import as_stream, on_dataflow
from tests.support.pictures import plain

COLOURS = ("red", "green", "blue")
L4 = {"type": "nvidia-l4"}


@pytest.fixture
def photos(project):
    project.spec["input"] = {"path": {"type": "string", "key": True}, "photo": "image"}
    project.spec["quality"] = {"max_reject_rate": 0.5}
    project.step["prompt"] = "see {{ photo }}"
    project.target["source"] = {"type": "files", "path": "photos"}
    (project.root / "photos").mkdir()
    for colour in COLOURS:
        (project.root / f"photos/{colour}.png").write_bytes(plain(colour))
    return project


def rows_asked(server):
    return {prompt: count for prompt, count in server.asked.items() if "Hello" not in prompt}


def test_a_run_knows_images_by_their_bytes_and_stores_none(photos, server):
    folder = photos.root / "photos"
    (folder / "twin.png").write_bytes(plain("red"))
    (folder / "cut.jpg").write_bytes(plain("red", "JPEG")[:-30])
    server.answer = lambda prompt, _: "" if "green" in prompt else prompt.upper()
    printed = photos.run()
    assert sorted(photos.output, key=str) == [
        {"path": "photos/blue.png", "reply": "SEE [BLUE]"},
        {"path": "photos/red.png", "reply": "SEE [RED]"},
        {"path": "photos/twin.png", "reply": "SEE [RED]"},
    ]
    cut, green = sorted(photos.rejects, key=str)
    assert (cut["row"], cut["reason"]) == ({"path": "photos/cut.jpg"}, "input")
    assert "photos/cut.jpg: photo is a damaged picture" in cut["detail"]
    assert (green["row"], green["response"]) == ({"path": "photos/green.png"}, "")
    assert rows_asked(server) == {f"see [{colour}]": 1 for colour in COLOURS}
    stored = b"".join(photos.stored().values()) + printed.encode()
    assert not any(mark in stored for mark in (b"PNG", b"iVBOR", b"JFIF", b"<image"))
    assert "pillow==" in (photos.folder / "requirements.txt").read_text()

    # A renamed file keeps its answer, and a changed one is asked again.
    server.forget()
    (folder / "blue.png").rename(folder / "sky.png")
    (folder / "twin.png").write_bytes(plain("blue", "WEBP"))
    photos.run()
    assert rows_asked(server) == {"see [blue]": 1}
    assert len(photos.output) == 3


@pytest.mark.parametrize("kind", ["parquet", "delta"])
def test_binary_columns_with_nulls_conditions_and_python(project, server, kind):
    red, blue = plain("red"), plain("blue", "JPEG")
    wrapped = [{"bytes": content, "path": "a"} for content in (blue, red, red)]
    table = pa.table({"id": [1, 2, 3], "front": wrapped, "back": [red, None, b"junk"]})
    if kind == "delta":
        write_deltalake(project.root / "rows", table)
    else:
        pq.write_table(table, project.root / "rows")
    (project.root / "measure.py").write_text(
        "def kind(row):\n    return row['front'][1:4] == b'PNG'"
    )
    project.target["source"] = {"type": kind, "path": "rows"}
    project.spec["quality"] = {"max_reject_rate": 0.5}
    project.spec["input"] = {
        "id": {"type": "integer", "key": True},
        "front": "image",
        "back": {"type": "image", "nullable": True, "sensitive": True},
    }
    project.step["prompt"] = "{{ front }} and {{ back | default('nothing') }}"
    project.spec["steps"] += [
        {
            "name": "turn",
            "when": {"back": {"is_null": False}},
            "prompt": "only {{ back }}",
            "output": {"other": "string"},
        },
        {
            "name": "png",
            "python": "measure.py:kind",
            "output": {"is_png": {"type": "boolean", "sensitive": False}},
        },
    ]
    project.run()
    assert sorted(project.output, key=str) == [
        {"id": 1, "reply": "[BLUE] AND [RED]", "other": "ONLY [RED]", "is_png": False},
        {"id": 2, "reply": "[RED] AND NOTHING", "other": None, "is_png": True},
    ]
    (reject,) = project.rejects
    assert (reject["row"], "back is damaged" in reject["detail"]) == ({"id": 3}, True)


def test_a_trial_of_images_stops_a_bad_prompt_and_then_lets_a_good_one_finish(photos, server):
    for number in range(300):
        (photos.root / f"photos/{number}.png").write_bytes(plain("red") + str(number).encode())
    server.answer = lambda prompt, _: prompt if "Hello" in prompt or "look" in prompt else ""
    assert "256 of the first 256 new answers" in photos.run(status=1)
    assert sum(rows_asked(server).values()) == 256
    server.forget()
    photos.step["prompt"] = "look {{ photo }}"
    photos.run()
    assert rows_asked(server) == {"look [red]": 301, "look [green]": 1, "look [blue]": 1}


def test_shards_count_the_bytes_of_images():
    image = prepared(plain("red"))
    assert Call("key", "ab", "", [], False, (image, image)).size == 2 + 2 * len(image.content)


def test_the_commands_name_an_image_and_never_show_it(photos, server):
    preview = json.loads(photos.cli("preview", "--json").stdout)
    assert "see <image photo, 32 by 32 pixels>" in str(preview)
    assert "SEE [GREEN]" in str(preview)

    (plan,) = json.loads(photos.cli("plan", "--json").stdout)["steps"]
    assert (plan["calls"], plan["tokens_in"] // 256) == (3, 3)

    server.forget()
    assert photos.cli("doctor").exit_code == 0
    assert rows_asked(server) == {"see [red]": 1}

    # The labels name their pictures by key, even where an image may be null.
    photos.spec["input"]["photo"] = {"type": "image", "nullable": True}
    photos.step["prompt"] = "{{ photo | default('none') }}"
    labels = "path,reply\nphotos/red.png,[red]\nphotos/blue.png,[green]\n"
    (photos.root / "labels.csv").write_text(labels)
    result = photos.cli("eval", "--labels", "labels.csv", "--json")
    (score,) = json.loads(result.stdout)["scores"]
    assert (score["rows"], score["right"]) == (2, 1)
    assert score["mistakes"][0]["examples"][0]["input"] == {"path": "photos/blue.png"}

    contract = photos.cli("export", "odcs").stdout
    assert "name: reply" in contract and "name: photo" not in contract


def test_diff_sees_that_an_image_joins_a_prompt(photos):
    photos.step["prompt"] = "see {{ path }}"
    photos.generate()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "specs"], ["commit", "-m", "first"]):
        subprocess.run([*git, *command], cwd=photos.root, check=True, capture_output=True)
    photos.step["prompt"] = "see {{ photo }}"
    result = photos.cli("diff")
    assert result.exit_code == 0
    assert "where a column of the prompt now gives other text" in " ".join(result.output.split())


def test_generating_needs_no_pillow_and_a_text_job_gets_none(photos):
    photos.cli("validate")
    code = "import sys; sys.modules['PIL'] = None; from rowpact.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", code, "generate"], cwd=photos.root, check=True)
    assert list(photos.root.glob("generated/**/images.py"))
    del photos.spec["input"]["photo"]
    photos.step["prompt"] = "{{ path }}"
    photos.generate()
    assert "pillow" not in (photos.folder / "requirements.txt").read_text()
    assert not list(photos.root.glob("generated/**/images.py"))


def collecting(project):
    project.spec["steps"] += [
        {"name": "cut", "split": "reply", "into": "piece", "characters": 100},
        {"name": "all", "collect": {"photos": "photo"}},
    ]


def embedding(project):
    del project.step["prompt"]
    project.step.update(embed="{{ photo }}", output={"v": {"type": "vector", "dimensions": 4}})


def on_gpu(project, **model):
    on_dataflow(project, gpu=L4).update(
        source={"type": "files", "path": "gs://my-bucket/photos"},
        model=model | {"token_secret": "projects/my-project/secrets/token"},
    )


def using(**model):
    return lambda project: project.target.update(model={"engine": "keras", **model})


ERRORS = {
    "an image cannot be a key": lambda p: p.spec["input"].update(
        photo={"type": "image", "key": True}
    ),
    "only a column of `input` can be an image": lambda p: p.step.update(output={"a": "image"}),
    "can be an image": lambda p: p.spec["input"].update(a={"type": "array", "items": "image"}),
    "`truncate` is for text": lambda p: p.step.update(prompt="{{ photo | truncate(5) }}"),
    "an example cannot hold an image": lambda p: p.step.update(
        examples=[{"input": {"photo": "a.png"}, "output": {"reply": "a"}}]
    ),
    "`when` cannot compare the image": lambda p: p.step.update(when={"photo": "a.png"}),
    "an image cannot be collected": collecting,
    "`embed` takes text": embedding,
    "type jsonl cannot give the image": lambda p: p.target["source"].update(type="jsonl"),
    "type inline cannot give the image": lambda p: p.target.update(
        source={"type": "inline", "rows": [{"path": "a", "photo": "a.png"}]}
    ),
    "type pubsub cannot give the image": as_stream,
    "gives `image` with `type: image`": lambda p: p.spec["input"].update(image="string"),
    "gemma3_instruct_1b takes only text": using(preset="gemma3_instruct_1b"),
    "gemma3_instruct_4b_text takes only text": using(preset="gemma3_instruct_4b_text"),
    "gemma2_instruct_2b_en takes only text": using(preset="gemma2_instruct_2b_en"),
    "smollm2-135m-instruct takes only": using(preset="hf://HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gives images only to Gemma 3": using(preset="gemma4_instruct_4b"),
    "qwen3-8b takes only text": lambda p: on_gpu(p, engine="vllm", name="Qwen/Qwen3-8B"),
}


@pytest.mark.parametrize("message", ERRORS)
def test_what_cannot_work_is_a_spec_error(photos, message):
    ERRORS[message](photos)
    result = photos.cli("validate")
    assert result.exit_code != 0
    assert message in result.output


@pytest.mark.parametrize(
    ("model", "warns"),
    [
        ({"engine": "keras", "preset": "gemma3_instruct_4b"}, True),
        ({"engine": "keras", "preset": "hf://google/medgemma-4b-it"}, True),
        ({"engine": "vllm", "name": "google/gemma-3-4b-it"}, False),
        ({"engine": "vllm", "name": "Qwen/Qwen2.5-VL-3B-Instruct"}, False),
        ({"engine": "vllm", "name": "nvidia/Llama-3.1-Nemotron-Nano-VL-8B-V1"}, False),
        ({"engine": "vllm", "name": "HuggingFaceTB/SmolVLM-256M-Instruct"}, False),
    ],
)
def test_a_vision_model_is_valid_and_an_idle_gpu_is_a_warning(photos, model, warns):
    on_gpu(photos, **model)
    result = photos.cli("validate")
    assert result.exit_code == 0, result.output
    assert ("one row at a time" in result.output) == warns
