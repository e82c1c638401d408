"""How a Beam target runs on Dataflow."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from rowpact.platforms.beam.spec.cloud import PROJECT
from rowpact.spec.base import Line, SpecModel, matching

GpuType = Literal[
    "nvidia-l4",
    "nvidia-tesla-t4",
    "nvidia-tesla-p4",
    "nvidia-tesla-v100",
    "nvidia-tesla-a100",
    "nvidia-a100-80gb",
    "nvidia-h100-80gb",
    "nvidia-h100-mega-80gb",
    "nvidia-rtx-pro-6000",
]
Project = Annotated[
    str,
    matching(PROJECT, "a project ID, such as my-shop-123"),
    matching(r"[a-z].+[a-z0-9]", "a project ID, such as my-shop-123: Dataflow takes no number"),
]
Region = Annotated[str, matching(r"[a-z]+-[a-z]+[0-9]+", "a region, such as us-central1")]
Bucket = Annotated[
    str,
    matching(
        r"gs://[a-z0-9][a-z0-9._-]{1,220}[a-z0-9](/[\w.=/-]*)?",
        "a folder such as gs://bucket/dataflow",
    ),
    AfterValidator(lambda path: path.rstrip("/")),
]
Image = Annotated[
    str,
    matching(
        r"[a-z0-9.-]+\.[a-z]+(/[a-z0-9]+([._-]+[a-z0-9]+)*){2,}",
        "an image's full path in Artifact Registry, with no tag: the tag comes from the code",
    ),
]
JobName = Annotated[
    str,
    matching(
        r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?",
        "a job name: use up to 63 lower-case letters, digits and hyphens",
    ),
]
Account = Annotated[str, matching(r"[\w.-]+@[a-z0-9.-]+", "a service account's email address")]
Subnetwork = Annotated[
    str,
    matching(
        rf"(https://www\.googleapis\.com/compute/v1/projects/{PROJECT}/)?"
        r"regions/[a-z0-9-]+/subnetworks/[a-z0-9-]+",
        "a subnetwork: write regions/REGION/subnetworks/NAME, or its full URL",
    ),
]
KmsKey = Annotated[
    str,
    matching(
        rf"projects/{PROJECT}/locations/[a-z0-9-]+/keyRings/[\w-]+/cryptoKeys/[\w-]+",
        "a key: write projects/PROJECT/locations/REGION/keyRings/RING/cryptoKeys/KEY",
    ),
]
Machine = Annotated[
    str, matching(r"[a-z0-9]+(-[a-z0-9]+)+", "a machine type, such as n1-highmem-4")
]
LABEL = "up to 63 lower-case letters, digits, hyphens and underscores"
LabelKey = Annotated[str, matching(r"[a-z][a-z0-9_-]{0,62}", f"a label: use {LABEL}")]
LabelValue = Annotated[
    str,
    BeforeValidator(lambda value: str(value).lower() if isinstance(value, int) else value),
    matching(r"[a-z0-9_-]{0,63}", f"a label's value: use {LABEL}"),
]
FlagName = Annotated[str, matching(r"[a-z][a-z0-9_-]*", "a flag's name, without its dashes")]
SWITCHES = {"true": True, "false": False}
_switch = BeforeValidator(lambda v: SWITCHES.get(v.lower(), v) if isinstance(v, str) else v)
FlagValue = Annotated[bool | int | float | Line, _switch]


def _short_gpu(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class Gpu(SpecModel):
    type: GpuType = Field(description="The accelerator.")
    count: int = Field(1, ge=1, description="GPUs on each worker. Each holds a copy of the model.")


class Dataflow(SpecModel):
    project: Project = Field(description="The project that runs the job.")
    region: Region = Field(description="Where it runs.")
    temp_location: Bucket = Field(description="A gs:// folder for temporary files.")
    image: Image = Field(description="Where the image is pushed, with no tag.")
    gpu: Annotated[Gpu, BeforeValidator(_short_gpu, GpuType | Gpu)] | None = Field(
        None, description="The workers' GPUs."
    )
    python: Literal["3.11", "3.12", "3.13", "3.14"] | None = Field(
        None, description="The image's Python, which `rowpact run` must share. By default 3.11."
    )
    machine_type: Machine | None = Field(None, description="By default it suits the model and GPU.")
    disk_gb: int | None = Field(None, ge=30, le=65536, description="By default it suits the model.")
    max_workers: int | None = Field(
        None, ge=1, le=4000, description="By default 1 with a GPU, and otherwise 4."
    )
    min_workers: int | None = Field(
        None,
        ge=1,
        le=4000,
        description="The job starts with this many workers and keeps them, busy or not.",
    )
    job_name: JobName | None = Field(None, description="By default the spec's and target's names.")
    service_account: Account | None = Field(None, description="The account that workers run as.")
    subnetwork: Subnetwork | None = Field(None, description="The workers' subnetwork.")
    public_ips: bool = Field(True, description="False gives the workers private addresses only.")
    kms_key: KmsKey | None = Field(None, description="Encrypts the job's state and new tables.")
    labels: dict[LabelKey, LabelValue] = Field({}, max_length=60, description="The job's labels.")
    options: dict[FlagName, FlagValue | tuple[Line, ...]] = Field(
        {}, description="Further flags for Beam, by name."
    )

    @property
    def most_workers(self) -> int:
        return self.max_workers or (1 if self.gpu else 4)
