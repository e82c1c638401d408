"""Where the engine's time goes on a CPU, and how near it comes to the matrix-product limit.

python -m benchmarks.inference.breakdown DATA WORKLOAD:ROWS... [--model PRESET]
"""

import argparse
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from timeit import repeat
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.inference.pipeline import write_project
from benchmarks.inference.workloads import workloads
from rowpact.runtime.core.identity import request_for
from rowpact.runtime.engines.keras.model import KerasModel

PARTS = {
    "products": ("product",),
    "attention": ("attend",),
    "norms and activations": ("norm", "rotate", "gate"),
}


def product_limit(network: Any) -> float:
    """Operations a second in the best of several large float32 products, by XLA or the engine."""
    import jax

    from rowpact.runtime.engines.keras.cpu.arithmetic import CpuArithmetic
    from rowpact.runtime.engines.keras.cpu.matrices import to_panels

    square = jax.numpy.ones((2048, 2048))
    by_xla, on = jax.jit(lambda a: a @ a), CpuArithmetic(network._pool, network._threads)
    x, panels = np.ones((192, 512), "f4"), to_panels(np.ones((2**16, 512), "f4"))
    products = {
        2 * 2048**3: lambda: by_xla(square).block_until_ready(),
        2 * x.size * panels.outputs: lambda: on.product(x, panels),
    }
    return max(size / min(repeat(call, number=1, repeat=20)) for size, call in products.items())


def profile(engine: Any, task: Any, requests: list[Any]) -> tuple[Counter[str], float]:
    """Seconds that the calling thread spends in each part, and the operations that rows need."""
    from rowpact.runtime.engines.keras.cpu.arithmetic import CpuArithmetic

    seconds: Counter[str] = Counter()
    network = engine.decoder.network
    weights, read, logits = network._weights, network.read, network.logits
    block, depth = weights.blocks[0], len(weights.blocks)
    projection, *rest = (
        matrix.outputs * matrix.weights.shape[1]
        for matrix in (
            block.attention.weights,
            block.attention.output,
            block.mlp.up,
            block.mlp.down,
        )
    )
    steps: list[Any] = []
    outputs = []

    def timed(part: str, function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            if threading.current_thread() is threading.main_thread():
                seconds[part] += time.perf_counter() - started
            return result

        return call

    def counted_read(spans: Any, prefix_length: int) -> Any:
        steps.extend(spans)
        return read(spans, prefix_length)

    def counted_logits(rows: Any, tokens: Any) -> Any:
        outputs.append((len(rows), network.vocabulary_size if tokens is None else len(tokens)))
        return logits(rows, tokens)

    with ExitStack() as patches:
        for part, names in PARTS.items():
            for name in names:
                method = timed(part, getattr(CpuArithmetic, name))
                patches.enter_context(patch.object(CpuArithmetic, name, method))
        patches.enter_context(patch.multiple(network, read=counted_read, logits=counted_logits))
        started = time.perf_counter()
        list(engine.answer(task, requests))
        seconds["other"] = time.perf_counter() - started - seconds.total()

    positions = np.concatenate([np.arange(start, stop) for _, start, stop in steps])
    keys = sum(np.minimum(positions + 1, each.window).sum() for each in weights.blocks[:-1])
    width = len(weights.final_norm.scale)
    products = (
        len(positions) * (depth * projection + (depth - 1) * sum(rest))
        + int(keys) * 2 * weights.config.heads * weights.config.head_size
        + sum(rows * (sum(rest) + width * tokens) for rows, tokens in outputs)
    )
    return seconds, 2 * products


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    engines = {chat: KerasModel(options.model, chat=chat).load() for chat in (True, False)}
    limit = product_limit(engines[True].decoder.network)
    print(f"The limit is {limit / 1e9:.0f} GFLOP/s.\n")
    print("| workload | rows | rows/s | GFLOP/s | of the limit |", " | ".join(PARTS), "| other |")
    print("|---|" + "--:|" * (len(PARTS) + 5))
    for name, count in (choice.split(":") for choice in options.workloads):
        workload = workloads(options.data)[name].sample(int(count))
        engine = engines[workload.chat]
        with tempfile.TemporaryDirectory() as root:
            step = write_project(Path(root), workload, {"preset": options.model})
        requests = [request_for(step, {"text": text}) for text in workload.texts]
        list(engine.answer(step.task, requests[:1]))  # Builds the grammar.
        seconds, operations = profile(engine, step.task, requests)
        elapsed = seconds.total()
        shares = [f"{seconds[part] / seconds.total():.0%}" for part in (*PARTS, "other")]
        rate = operations / elapsed
        cells = [name, count, f"{len(requests) / elapsed:.1f}", f"{rate / 1e9:.0f}"]
        print("|", " | ".join([*cells, f"{rate / limit:.0%}", *shares]), "|", flush=True)


if __name__ == "__main__":
    main()
