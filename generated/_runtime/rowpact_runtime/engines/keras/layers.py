"""How a decoder block is wired, over tokens of many rows packed end to end.

The arithmetic is the device's own: see cpu/ and gpu/.
"""

from typing import Any, NamedTuple, Protocol

Array = Any  # NumPy's on a CPU, and JAX's on an accelerator.
Matrix = Any  # Weights, [output, input], in the form that the device multiplies by.


class Style(NamedTuple):
    """What a model's blocks have in common."""

    heads: int
    cache_heads: int
    head_size: int
    gelu: bool  # The activation, which is otherwise SiLU.
    embedding_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None


class Norm(NamedTuple):
    scale: Array
    epsilon: float


class Attention(NamedTuple):
    norm: Norm
    weights: Matrix  # Queries, keys and values, side by side.
    bias: Array | None
    query_norm: Norm | None
    key_norm: Norm | None


class Mixer(NamedTuple):
    output: Matrix
    output_norm: Norm | None
    norm: Norm
    up: Matrix  # The gate and the values, side by side.
    down: Matrix
    down_norm: Norm | None


class Arithmetic(Protocol):
    """Every result is float32."""

    def product(self, x: Array, weights: Matrix) -> Array: ...

    def norm(self, x: Array, norm: Norm) -> Array:
        """Scale the last axis by its root mean square."""

    def rotate(self, heads: Array, turn: Array) -> Array:
        """Turn each token's heads by its cosines, `turn[0]`, and sines, `turn[1]`."""

    def gate(self, x: Array, gelu: bool) -> Array:
        """The activation of each line's first half, times its second."""


def project(
    on: Arithmetic, style: Style, block: Attention, x: Array, turn: Array
) -> tuple[Array, Array, Array]:
    """The queries, keys and values, each as [token, head, head size]."""
    heads = on.product(on.norm(x, block.norm), block.weights)
    if block.bias is not None:
        heads += block.bias
    heads = heads.reshape(len(x), -1, style.head_size)
    first_key, first_value = style.heads, style.heads + style.cache_heads
    queries = _norm(on, heads[:, :first_key], block.query_norm)
    keys = _norm(on, heads[:, first_key:first_value], block.key_norm)
    scaled_turn = turn * style.head_size**-0.5
    return on.rotate(queries, scaled_turn), on.rotate(keys, turn), heads[:, first_value:]


def mix(on: Arithmetic, style: Style, block: Mixer, x: Array, attended: Array) -> Array:
    """The rest of a block: the attention's output and the feed-forward network."""
    x += _norm(on, on.product(attended, block.output), block.output_norm)
    hidden = on.gate(on.product(on.norm(x, block.norm), block.up), style.gelu)
    x += _norm(on, on.product(hidden, block.down), block.down_norm)
    return x


def logits(on: Arithmetic, style: Style, norm: Norm, table: Matrix, x: Array) -> Array:
    return capped(on.product(on.norm(x, norm), table), style.logit_cap)


def capped(x: Array, cap: float | None) -> Array:
    return x.__array_namespace__().tanh(x / cap) * cap if cap else x


def _norm(on: Arithmetic, x: Array, norm: Norm | None) -> Array:
    return x if norm is None else on.norm(x, norm)
