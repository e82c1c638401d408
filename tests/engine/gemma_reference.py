"""Record the logits that transformers gives for tiny random Gemmas, for test_gemma_logits.py.

Run it with a Python that has torch and transformers: python tests/engine/gemma_reference.py
"""

import json
import tempfile
import zlib
from copy import deepcopy
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

RECORD = Path(__file__).with_name("gemma_logits.json")
TOKENS = [2, *(7 + n * 37 % 390 for n in range(23))]  # Three times the sliding window.
PROMPT_LENGTH = 21  # The tokens after these are read one at a time, through the cache.
KEPT = slice(None, None, 13)  # Of the vocabulary.

TEXT = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": 8,
}
GEMMA_2 = TEXT | {
    "model_type": "gemma2",
    "architectures": ["Gemma2ForCausalLM"],
    "num_hidden_layers": 2,
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "attn_logit_softcapping": 5.0,
    "final_logit_softcapping": 3.0,
}
GEMMA_3 = TEXT | {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA_4 = TEXT | {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 400,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}
VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
    "patch_size": 4,
    "vision_use_head": False,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# Each is the config.json of a real size, with its features kept and its widths shrunk.
CONFIGS = {
    "gemma-2-9b": GEMMA_2,
    # The 27B models scale queries by hidden_size / num_attention_heads.
    "gemma-2-27b": GEMMA_2 | {"query_pre_attn_scalar": 8},
    "gemma-3-27b": GEMMA_3 | {"head_dim": 16, "query_pre_attn_scalar": 8},
    # This one sees images, and leaves head_dim to its default.
    "gemma-3-4b": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": GEMMA_3,
        "vision_config": VISION,
        "mm_tokens_per_image": 1,
    },
    "gemma-4-e2b": GEMMA_4
    | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma-4-31b": GEMMA_4 | KEYS_AS_VALUES,
    "gemma-4-26b-a4b": GEMMA_4
    | KEYS_AS_VALUES
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
}


def write_checkpoint(folder, config, shapes):
    """Each weight follows from its name, so a record needs only the shapes."""
    weights = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, shape)
        weights[name] = (values + 1 if len(shape) == 1 else values).astype(np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def reference(config, folder):
    import torch
    import transformers

    model_class = getattr(transformers, config["architectures"][0])
    model_class(model_class.config_class.from_dict(deepcopy(config))).save_pretrained(folder)
    # Google's checkpoints, and KerasHub, have an older name for the vision encoder.
    shapes = {
        name.replace("vision_tower.", "vision_tower.vision_model."): array.shape
        for name, array in load_file(folder / "model.safetensors").items()
    }
    write_checkpoint(folder, config, shapes)
    # Only the eager attention applies Gemma 2's cap.
    model = model_class.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS])).logits[0, PROMPT_LENGTH - 1 :, KEPT]
    return {"shapes": shapes, "logits": logits.double().numpy().round(6).tolist()}


def main():
    lines = []
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f'"{name}": {json.dumps(reference(config, Path(folder)))}')
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
