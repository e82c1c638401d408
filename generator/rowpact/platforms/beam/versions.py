"""The versions that generated pipelines pin. The launcher and the workers must agree on them."""

BEAM = "2.79.0"
FILELOCK = "filelock==4.7.0"
PYTHON = "3.11"
JAX = "0.10.2"
HUB = "huggingface-hub==2.9.0"
TOKENIZERS = "tokenizers==0.23.3"
SPLITTER = "semantic-text-splitter==0.33.1"

# keras-nlp alone resolves to releases of keras and tokenizers that it cannot run with.
KERAS = (
    HUB,
    f"jax=={JAX}",
    "keras==3.15.1",
    "keras-nlp==0.32.0",
    "llguidance==1.9.1",
    "numba==0.68.1",
    "safetensors==0.8.0",
    "sentencepiece==0.2.3",
    TOKENIZERS,
)

# By rowpact's extra. openpyxl refuses XML bombs only if defusedxml is installed.
READERS = {
    "delta": ("deltalake==1.8.0",),
    "images": ("pillow==13.1.0",),
    "pdf": ("pypdfium2==5.16.1",),
    "xlsx": ("defusedxml==0.7.1", "openpyxl==3.1.5"),
}

# These exist only for Linux, and a launch from another system needs neither.
ONLY_LINUX = '; sys_platform == "linux"'
CUDA = f"jax[cuda12]=={JAX}{ONLY_LINUX}"
VLLM = (f"apache-beam[vllm]=={BEAM}{ONLY_LINUX}", HUB)  # Beam's extra pins vLLM.

# Newer releases of cuDNN run only on this compute capability and above, so not on a V100 or a P4.
OLDEST_FOR_NEW_CUDNN = 7.5
OLD_CUDNN = f"nvidia-cudnn-cu12==9.10.2.21{ONLY_LINUX}"
