"""The models that a Beam target can run."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rowpact.platforms.beam.spec.cloud import SecretName
from rowpact.platforms.beam.spec.dataflow import FlagName, FlagValue
from rowpact.spec.base import Count, Line, SpecModel, invalid, matching
from rowpact.spec.files import Location

EnvironmentName = Annotated[
    str,
    # The value is not echoed: it may be the key itself.
    Field(pattern=r"^[A-Z_][A-Z0-9_]{0,63}$"),
]
BaseUrl = Annotated[
    str,
    Field(pattern=r"^https?://[^/@?#\s]+(/[^?#\s]*)?$"),
]
KerasFile = Annotated[Location, matching(r".*\.keras", "a .keras file; for a folder, use `preset`")]
HubName = Annotated[str, matching(r"\w[\w.-]*/[\w.-]+", "a Hugging Face model: write owner/name")]


class Engine(SpecModel):
    revision: Line | None = Field(
        None, description="Change this when the weights behind a name change, to ask again."
    )


class WorkerEngine(Engine):
    """A model whose weights the worker holds."""

    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        None, description="The precision to compute in. By default it suits the hardware."
    )
    context: Count | None = Field(None, description="The context length, if not the model's own.")
    token_secret: SecretName | None = Field(
        None, description="The Secret Manager secret that holds a Hugging Face or Kaggle token."
    )


class KerasEngine(WorkerEngine):
    engine: Literal["keras"] = Field(description="Run the model in the worker, through KerasNLP.")
    preset: Line | None = Field(None, description="A KerasNLP preset, hf://owner/name or ./folder.")
    path: KerasFile | None = Field(None, description="A .keras file, local or gs://.")
    chat: bool = Field(True, description="False sends the text with no chat format.")

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.preset) == bool(self.path):
            raise invalid("a keras model has either `preset` or `path`")
        if self.path and self.token_secret:
            raise invalid("a .keras file needs no token", "token_secret", at_key=True)
        if (self.preset or "").startswith("gs://"):
            raise invalid("save the preset as a .keras file, and give that as `path`", "preset")
        return self


class VllmEngine(WorkerEngine):
    engine: Literal["vllm"] = Field(description="Run a vLLM server on the worker's GPUs.")
    name: HubName = Field(description="The model on Hugging Face, such as google/gemma-3-4b-it.")
    options: dict[FlagName, FlagValue] = Field(
        {}, description="Further flags for the server, by name."
    )


class OpenAIEngine(Engine):
    engine: Literal["openai"] = Field(description="Call any OpenAI-compatible server.")
    base_url: BaseUrl = Field(description="The API's address, such as http://localhost:8080/v1.")
    name: Line = Field(description="The model's name on the server.")
    api_key_env: EnvironmentName | None = Field(
        None, description="The name of the environment variable that holds the key."
    )
    api_key_secret: SecretName | None = Field(
        None, description="The Secret Manager secret that holds the key: projects/P/secrets/NAME."
    )
    concurrency: int = Field(16, ge=1, le=1024, description="Calls in flight for each process.")
    requests_per_minute: float | None = Field(
        None, gt=0, description="The most calls that each process starts in a minute."
    )
    timeout: float = Field(120.0, gt=0, le=86400, description="Seconds to wait for one answer.")

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if self.api_key_env and self.api_key_secret:
            raise invalid("a model has either `api_key_env` or `api_key_secret`")
        return self
