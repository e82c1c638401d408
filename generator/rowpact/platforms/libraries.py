"""The libraries that read a job's source and run its steps, at the versions that jobs pin."""

from rowpact.job.job import Job
from rowpact.spec.stages import PythonSpec

HUB = "huggingface-hub==2.9.0"
TOKENIZERS = "tokenizers==0.23.3"
SPLITTER = "semantic-text-splitter==0.33.1"

# By rowpact's extra. openpyxl refuses XML bombs only if defusedxml is installed.
READERS = {
    "delta": ("deltalake==1.8.0",),
    "images": ("pillow==13.1.0",),
    "pdf": ("pypdfium2==5.16.1",),
    "xlsx": ("defusedxml==0.7.1", "openpyxl==3.1.5"),
}


def step_requirements(job: Job) -> list[str]:
    """The lines for pip of the steps that ask no model."""
    lines = [SPLITTER] if job.splits else []
    if any(split.tokenizer for split in job.splits):
        lines += [HUB, TOKENIZERS]
    for step in job.spec.steps:
        lines += step.requirements if isinstance(step, PythonSpec) else ()
    return lines
