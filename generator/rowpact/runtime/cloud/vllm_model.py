"""A vLLM model that needs a Hugging Face token, which is in Secret Manager."""

import os
from dataclasses import dataclass

from ..engines.vllm.model import VllmModel
from .secrets import read_secret


@dataclass(frozen=True, kw_only=True)
class GatedVllmModel(VllmModel):
    token_secret: str

    def _sign_in(self) -> None:
        os.environ["HF_TOKEN"] = read_secret(self.token_secret)
