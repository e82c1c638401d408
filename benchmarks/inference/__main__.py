"""python -m benchmarks.inference DATA [WORKLOAD...]: see docs/performance.md."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.inference.comparison import Comparison
from benchmarks.inference.process import Result
from benchmarks.inference.workloads import workloads


class Plan(NamedTuple):
    """The rows are a random sample. The slower contenders get the first of them."""

    rows: int
    llama_rows: int = 0
    llama_flags: str = ""  # The fastest found for this workload.
    library_rows: int = 0
    batch: int = 16
    generate_batch: int = 16


PLANS = {
    "classify": Plan(990, 990, "-np 16 -kvu", 32, generate_batch=1),
    "reply": Plan(990, 256, "-np 32 -kvu", 32, batch=32),
    "intents": Plan(800, 128, "-np 8", 4, batch=4, generate_batch=1),
    "extract": Plan(800, 192, "-np 16 -kvu", 16),
    "embed": Plan(4096, library_rows=4096, batch=4096),
    "long": Plan(4, 4, "-np 1"),
    "mixed": Plan(56, 56, "-np 4 -kvu"),
    "unshared": Plan(512, 192, "-np 32 -kvu"),
}


def main() -> None:
    options = _options()
    everything = workloads(options.data)
    print("| workload | contender | rows | rows/s | lead | process s | peak MB | right | same |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in options.workloads or PLANS:
        plan = PLANS[name]
        workload = everything[name].sample(max(round(plan.rows * options.scale), 1))
        with tempfile.TemporaryDirectory() as root:
            comparison = Comparison(workload, Path(root), options)
            ours = comparison.pipeline()
            _report(name, "generated pipeline", comparison, ours, ours)
            for contender, result in _peers(comparison, plan, options):
                _report(name, contender, comparison, result, ours)


def _peers(
    comparison: Comparison, plan: Plan, options: argparse.Namespace
) -> Iterator[tuple[str, Result]]:
    count, batch = options.library_rows or plan.library_rows, options.batch or plan.batch
    if comparison.step.format == "vector":
        if options.torch_python:
            yield "sentence-transformers", comparison.library("sentence_transformers", count, batch)
        return
    if options.llama_server:
        flags = options.llama_flags or plan.llama_flags
        yield f"llama.cpp `{flags}`", comparison.llama(plan.llama_rows, flags)
    if count and options.torch_python:
        yield "transformers", comparison.library("transformers", count, batch)
    if count and options.generate:
        batch = options.batch or plan.generate_batch
        yield "KerasHub `generate()`", comparison.library("generate", count, batch)


def _report(
    name: str, contender: str, comparison: Comparison, result: Result, ours: Result
) -> None:
    rate, our_rate = (len(r.answers) / r.warm_seconds for r in (result, ours))
    accuracy = comparison.accuracy(result)
    cells = [
        name,
        contender,
        f"{len(result.answers):,}",
        f"{rate:,.2f}",
        "" if result is ours else f"{our_rate / rate:.2f}",
        f"{result.process_seconds:.1f}",
        f"{result.peak_megabytes:,.0f}",
        "" if accuracy is None else f"{accuracy:.1%}",
        "" if result is ours else f"{comparison.agreement(result, ours):.0%}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time generated pipelines beside their peers.")
    add = parser.add_argument
    add("data", type=Path, help="the folder of reviews.csv, intents.csv and bookings.jsonl")
    add("workloads", nargs="*", help=f"of {', '.join(PLANS)}; all by default")
    add("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct", help="or an absolute folder")
    add("--dtype", default="float32")
    add("--scale", type=float, default=1, help="multiplies the number of rows")
    add("--compiled", action="store_true", help="skip the first run, which fills the compile cache")
    add("--llama-server", type=Path, help="a llama-server built natively for this machine")
    add("--gguf", type=Path, help="the same model, converted to f16 GGUF")
    add("--llama-flags", help="replaces each workload's flags; it must have -np")
    add("--torch-python", type=Path, help="a Python with transformers and sentence-transformers")
    add("--generate", action="store_true", help="also time KerasHub's generate()")
    add("--library-rows", type=int, help="rows for transformers and generate()")
    add("--batch", type=int, help="their batch size")
    options = parser.parse_intermixed_args()
    if unknown := set(options.workloads) - set(PLANS):
        parser.error(f"there is no workload {min(unknown)}")
    if options.llama_server and not options.gguf:
        parser.error("--llama-server needs --gguf")
    return options


if __name__ == "__main__":
    main()
