"""The arithmetic of a decoder block, for XLA to compile."""

import jax
import jax.numpy as jnp
from jax import Array

from ..layers import Norm


class XlaArithmetic:
    def product(self, x: Array, weights: Array) -> Array:
        return contract("td,fd->tf", x, weights)

    def norm(self, x: Array, norm: Norm) -> Array:
        squares = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(squares + norm.epsilon) * norm.scale

    def rotate(self, heads: Array, turn: Array) -> Array:
        first, second = jnp.split(heads, 2, axis=-1)
        cos, sin = turn[:, :, None]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def gate(self, x: Array, gelu: bool) -> Array:
        gate, values = jnp.split(x, 2, axis=1)
        return (jax.nn.gelu(gate) if gelu else jax.nn.silu(gate)) * values


def contract(equation: str, x: Array, weights: Array) -> Array:
    # "highest" stops a GPU from rounding float32 operands.
    precision = "highest" if weights.dtype == jnp.float32 else None
    x = x.astype(weights.dtype)
    return jnp.einsum(equation, x, weights, precision=precision, preferred_element_type=jnp.float32)
