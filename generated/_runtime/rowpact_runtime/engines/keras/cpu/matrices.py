"""Matrix products from weights that are laid out once, when the model loads.

XLA lays the weights out again in every call, which costs a quarter of a product of 128 tokens. Nor
can it, or NumPy's BLAS, keep weights in 16 bits while it multiplies in 32.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .compiling import HAS_AVX512, LINE_BYTES, kernel
from .vectors import add_products, load, prefetch, store, zeros

# The sums of a tile of tokens for a panel of outputs fill the processor's registers.
TILE, PANEL = 6, 64 if HAS_AVX512 else 16
AHEAD = 4096  # Weights to fetch before they are needed.


class Panels(NamedTuple):
    """A matrix, in the order that a product reads it."""

    weights: Any  # [panel, input, output in the panel], as `load` expects them.
    outputs: int


def to_panels(matrix: Any) -> Panels:
    """Weights that bfloat16 holds exactly, as most checkpoints' are, take half the memory."""
    outputs, inputs = matrix.shape
    matrix = matrix.astype(np.float32, copy=False)
    if outputs % PANEL:
        matrix = np.pad(matrix, [(0, -outputs % PANEL), (0, 0)])
    halves = matrix.reshape(-1, 2, PANEL // 2, inputs).transpose(0, 3, 1, 2)
    bits = halves.view(np.uint32)
    if np.bitwise_or.reduce(bits, axis=None) & 0xFFFF:
        weights = aligned(halves.shape, np.float32)
        weights[:] = halves
    else:
        weights = aligned((len(bits), inputs, PANEL // 2), np.uint32)
        np.bitwise_or(bits[:, :, 0] >> 16, bits[:, :, 1], out=weights)
        weights = weights.view(np.uint16)
    return Panels(weights.reshape(-1, inputs, PANEL), outputs)


def lines_of(matrix: Panels, outputs: Any) -> Any:
    """Some outputs' weights, in float32."""
    panels, places = np.divmod(outputs, PANEL)
    if matrix.weights.dtype == np.float32:
        return matrix.weights[panels, :, places]
    half, place = np.divmod(places, PANEL // 2)
    return (matrix.weights[panels, :, 2 * place + half].astype(np.uint32) << 16).view(np.float32)


def aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """An empty array that starts a cache line, since a vector across two lines is slower."""
    space = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, space, -space.ctypes.data % LINE_BYTES)


@kernel(*(f"void(f4[:, ::1], {kind}[:, :, ::1], f4[:, ::1], i8, i8)" for kind in ("u2", "f4")))
def multiply(x: Any, weights: Any, out: Any, first_panel: int, last_panel: int) -> None:
    tokens, inputs = x.shape
    starts = np.empty(TILE, np.int64)
    for panel in range(first_panel, last_panel):
        for token in range(0, tokens, TILE):
            for n in range(TILE):  # Past the end, the last token stands in.
                starts[n] = min(token + n, tokens - 1) * inputs
            sums = zeros(TILE, PANEL)
            for step in range(inputs):
                place = (panel * inputs + step) * PANEL
                for line in range(0, PANEL, LINE_BYTES // weights.itemsize):
                    prefetch(weights, place + line + AHEAD)
                sums = add_products(sums, x, starts, step, load(weights, place, PANEL))
            for n in range(TILE):
                store(out, min(token + n, tokens - 1) * out.shape[1] + panel * PANEL, sums[n])
