"""Small random models with real tokenizers, made on the spot."""

import io
import random
from contextlib import nullcontext
from functools import cache

import numpy as np
import sentencepiece

from rowpact.runtime.engines.keras.framework import loading

with loading("KerasHub"):
    import keras
    import keras_hub

    from rowpact.runtime.engines.keras.opening import quick_building

WORDS = [
    "the",
    "a",
    "of",
    "to",
    "and",
    "is",
    "was",
    "it",
    "I",
    "like",
    "pizza",
    "phone",
    "battery",
    "great",
    "good",
    "bad",
    "poor",
    "works",
    "broke",
    "love",
    "hate",
    "tell",
    "me",
    "sentiment",
    "phrase",
    "review",
    "positive",
    "negative",
    "user",
    "model",
    "table",
    "people",
    "time",
    "date",
]
VOCABULARY_SIZE = 400
WINDOW = 8
IMAGE_SIZE = 16
GEMMA_MARKERS = ("<start_of_turn>", "<end_of_turn>")
GEMMA_4_MARKERS = ("<|turn>", "<turn|>", "<|channel>", "<channel|>")
SHAPE = {
    "vocabulary_size": VOCABULARY_SIZE,
    "num_layers": 2,
    "num_query_heads": 4,
    "num_key_value_heads": 2,
    "hidden_dim": 32,
    "intermediate_dim": 64,
}
GEMMA_2 = {
    "use_post_ffw_norm": True,
    "use_post_attention_norm": True,
    "use_sliding_window_attention": True,
    "sliding_window_size": WINDOW,
}


def sentences(count, seed=0, longest=12):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, longest))) for _ in range(count)]


@cache
def sentence_pieces(markers=GEMMA_MARKERS):
    """A vocabulary laid out like Gemma's."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(300)),
        model_writer=proto,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=[*markers, "\n"],
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        eos_piece="<eos>",
        bos_piece="<bos>",
        minloglevel=2,
    )
    return proto.getvalue()


def randomized(build):
    """Build a model in which every weight matters, so that its answers depend on the prompt."""
    with quick_building() if keras.config.backend() == "jax" else nullcontext():
        model = build()
    chance = np.random.default_rng(0)
    for variable in model.trainable_variables:
        small = "embedding" in variable.path or "bias" in variable.path or "beta" in variable.path
        values = chance.normal(0, 0.1 if small else 0.3, variable.shape)
        variable.assign(values + (len(variable.shape) == 1 and not small))
    return model


def tiny_gemma(generation=1, markers=GEMMA_MARKERS):
    models, proto = keras_hub.models, sentence_pieces(markers)

    def build():
        if generation == 3:
            tokenizer = models.Gemma3Tokenizer(proto, has_vision_tokens=False)
            # The sixth block is the first that sees beyond the window.
            backbone = models.Gemma3Backbone(
                **{**SHAPE, **GEMMA_2, "num_layers": 6},
                head_dim=16,
                image_size=None,
                global_rope_scaling_factor=8.0,
            )
            preprocessor = models.Gemma3CausalLMPreprocessor(tokenizer)
            return models.Gemma3CausalLM(preprocessor, backbone)
        caps = {"attention_logit_soft_cap": 5.0, "final_logit_soft_cap": 3.0}
        extras = {**GEMMA_2, **caps} if generation == 2 else {}
        preprocessor = models.GemmaCausalLMPreprocessor(models.GemmaTokenizer(proto))
        backbone = models.GemmaBackbone(**SHAPE, head_dim=16, **extras)
        return models.GemmaCausalLM(backbone, preprocessor)

    return randomized(build)


def tiny_gemma_with_vision():
    """A Gemma 3 that reads an image as four tokens."""
    models = keras_hub.models
    proto = sentence_pieces((*GEMMA_MARKERS, "<start_of_image>", "<end_of_image>", "<img>"))

    def build():
        encoder = models.Gemma3VisionEncoder(
            image_size=IMAGE_SIZE,
            patch_size=4,
            pool_size=2,
            num_heads=2,
            hidden_dim=16,
            num_layers=1,
            intermediate_dim=32,
            output_dim=SHAPE["hidden_dim"],
        )
        backbone = models.Gemma3Backbone(
            **SHAPE, head_dim=16, image_size=IMAGE_SIZE, vision_encoder=encoder
        )
        converter = keras_hub.layers.Gemma3ImageConverter(
            image_size=(IMAGE_SIZE, IMAGE_SIZE), scale=1 / 127.5, offset=-1.0
        )
        preprocessor = models.Gemma3CausalLMPreprocessor(
            models.Gemma3Tokenizer(proto), converter, num_vision_tokens_per_image=4
        )
        return models.Gemma3CausalLM(preprocessor, backbone)

    return randomized(build)


def tiny_gemma_3n():
    models = keras_hub.models
    media = [
        f"<{part}>"
        for kind in ("image", "audio")
        for part in (f"start_of_{kind}", f"end_of_{kind}", f"{kind}_soft_token")
    ]

    def build():
        tokenizer = models.Gemma3nTokenizer(
            sentence_pieces((*GEMMA_MARKERS, *media, "<img>", "<mask>", "[multimodal]"))
        )
        backbone = models.Gemma3nBackbone(
            text_vocab_size=VOCABULARY_SIZE,
            text_hidden_size=32,
            num_hidden_layers=2,
            pad_token_id=0,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=16,
            intermediate_size=[48, 48],
            hidden_activation="gelu_approximate",
            layer_types=["sliding_attention", "full_attention"],
            sliding_window=WINDOW,
            rope_theta=1e6,
            max_position_embeddings=512,
            vocab_size_per_layer_input=VOCABULARY_SIZE,
            hidden_size_per_layer_input=8,
            altup_num_inputs=2,
            laurel_rank=4,
        )
        preprocessor = models.Gemma3nCausalLMPreprocessor(tokenizer)
        return models.Gemma3nCausalLM(preprocessor=preprocessor, backbone=backbone)

    return randomized(build)


def tiny_relative(family):
    """A model of another family, over the same vocabulary."""
    models = keras_hub.models
    window = {"sliding_window_size": WINDOW}
    sizes = {
        "Llama": SHAPE,
        "Mistral": {**SHAPE, "sliding_window": WINDOW},
        "Qwen": {**SHAPE, **window, "use_sliding_window_attention": True},
        "Qwen3": {**SHAPE, **window, "head_dim": 16},
        "GPT2": {**{key: n for key, n in SHAPE.items() if "heads" not in key}, "num_heads": 4},
    }[family]

    def build():
        preprocessor = models.GemmaCausalLMPreprocessor(models.GemmaTokenizer(sentence_pieces()))
        backbone = getattr(models, f"{family}Backbone")(**sizes)
        return getattr(models, f"{family}CausalLM")(backbone, preprocessor)

    return randomized(build)


def save_tiny_gemma(path):
    """Save a two-layer Gemma as a .keras file. Its free text is noise, and seldom ends."""
    with loading(str(path)):
        tiny_gemma().save(path)
    return path
