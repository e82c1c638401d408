"""Gemma 3's vision models give the answers of KerasHub's own generate()."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from rowpact.runtime.core.engine import Request, RunStopped, canary_for
from rowpact.runtime.engines.keras.model import KerasModel
from rowpact.runtime.io.images import prepared
from tests.engine.asking import ask, text_task
from tests.engine.tiny_models import IMAGE_SIZE, tiny_gemma_with_vision
from tests.support.pictures import drawn, saved

TASK = replace(text_task("tell me", max_tokens=8), images=2)
PICTURES = [
    drawn(colour, shape).resize((IMAGE_SIZE, IMAGE_SIZE))
    for colour, shape in [("red", "circle"), ("blue", "square"), ("green", "triangle")]
]


def generated(model, prompt, pictures):
    """KerasHub's preprocessor needs TensorFlow, so its steps are spelled out here."""
    tokenizer, converter = model.preprocessor.tokenizer, model.preprocessor.image_converter
    places = "<img>" * model.backbone.num_vision_tokens_per_image
    text = prompt.replace("{}", f"\n\n<start_of_image>{places}<end_of_image>\n\n")
    text = f"<start_of_turn>user\ntell me\n\n{text}<end_of_turn>\n<start_of_turn>model\n"
    encoded = [tokenizer.start_token_id, *np.ravel(tokenizer(text))]
    tokens = np.array([encoded + [0] * (64 - len(encoded))], "int32")
    inputs = {
        "token_ids": tokens,
        "padding_mask": tokens != 0,
        "images": converter(np.array(pictures))[None],
        "vision_mask": tokens == tokenizer.image_placeholder_id,
        "vision_indices": np.flatnonzero(tokens == tokenizer.image_placeholder_id)[None],
    }
    output = model.make_generate_function()(inputs)["token_ids"][0]
    return output[len(encoded) :][: TASK.parameters.max_tokens].tolist(), len(encoded)


def test_answers_follow_the_pictures_as_in_keras_hub(tmp_path):
    model = tiny_gemma_with_vision()
    model.save(tmp_path / "gemma.keras")
    model.compile(sampler="greedy")
    engine = KerasModel(path=str(tmp_path / "gemma.keras"), context=512).load()
    text_before = ask(engine, text_task(), ["pizza is"])

    cases = [("the {} is", [picture]) for picture in PICTURES] + [("{} a {}", PICTURES[:2])]
    requests = []
    for number, (prompt, pictures) in enumerate(cases):
        images = tuple(prepared(saved(picture)) for picture in pictures)
        requests.append(Request(str(number), prompt.format(*images), images))
    answers = dict(engine.answer(TASK, requests))
    for number, (prompt, pictures) in enumerate(cases):
        tokens, length = generated(model, prompt, pictures)
        text = b"".join(engine.prompter.answer_pieces[token] for token in tokens)
        assert answers[str(number)][:3] == (text.decode(errors="replace"), "truncated", length)
    assert len({answer.text for answer in answers.values()}) == len(cases)
    assert ask(engine, text_task(), ["pizza is"]) == text_before

    # KerasHub's converter would crop both of these to their white middle.
    wide = [Image.new("RGB", (160, 16), colour) for colour in ("red", "blue")]
    for picture in wide:
        picture.paste("white", (60, 0, 100, 16))
    images = [prepared(saved(picture)) for picture in wide]
    found = dict(engine.answer(TASK, [Request(i.digest, f"the {i} is", (i,)) for i in images]))
    assert len({answer.text for answer in found.values()}) == 2


def test_a_text_model_stops_the_run(gemma):
    with pytest.raises(RunStopped, match="cannot take the step's images"):
        list(gemma.answer(TASK, [canary_for(TASK)]))
