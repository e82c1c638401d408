"""The stages of a step. Each is compiled once for a shape and then serves every block, so a deep
model compiles as quickly as a shallow one."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..layers import Attention, Mixer, Norm, Style, capped, logits, mix, project
from .arithmetic import XlaArithmetic, contract
from .tiles import Tiles

HIDDEN = -1e30  # Finite, so that padding, which sees nothing, yields no NaN.
XLA = XlaArithmetic()


class Cache(NamedTuple):
    keys: Array  # [cache head * slot, head size]
    values: Array


@partial(jax.jit, static_argnums=0)
def embed(style: Style, table: Array, tokens: Array) -> Array:
    return table[tokens].astype(jnp.float32) * style.embedding_scale


@partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache")
def begin_block(
    style: Style, chunks: int, block: Attention, x: Array, turn: Array, slots: Array, cache: Cache
) -> tuple[list[Array], Cache]:
    """Write the tokens' keys and values into the cache, in place, and return their queries."""
    queries, keys, values = project(XLA, style, block, x, turn)
    places = _places(style, cache, slots).T
    cache = Cache(
        cache.keys.at[places].set(keys.astype(cache.keys.dtype), mode="promise_in_bounds"),
        cache.values.at[places].set(values.astype(cache.keys.dtype), mode="promise_in_bounds"),
    )
    grouped = queries.reshape(len(x), style.cache_heads, -1, style.head_size).swapaxes(0, 1)
    return jnp.split(grouped, chunks, axis=1), cache


@partial(jax.jit, static_argnums=0)
def attend(style: Style, queries: Array, cache: Cache, tiles: Tiles, window: Array) -> Array:
    """One softmax over two sets of keys: the stem, read once, and each tile's own."""
    cache_heads, tokens, group, size = queries.shape
    count = len(tiles.slots)

    def fetch(slots: Array) -> list[Array]:
        places = _places(style, cache, slots)
        return [part.at[places].get(mode="promise_in_bounds") for part in cache]

    def score(scores: Array, distance: Array, related: Array | bool) -> Array:
        seen = (related & (distance >= 0) & (distance < window)).reshape(tokens, 1, -1)
        scores = capped(scores.reshape(cache_heads, tokens, group, -1), style.attention_cap)
        return jnp.where(seen, scores, HIDDEN)

    stem_keys, stem_values = fetch(tiles.stem_slots)
    own_keys, own_values = fetch(tiles.slots)
    stem = score(
        contract("hqd,hkd->hqk", queries.reshape(cache_heads, -1, size), stem_keys),
        tiles.query_positions.reshape(-1, 1) - tiles.stem_positions,
        True,
    )
    own = score(
        contract("htqd,htkd->htqk", queries.reshape(cache_heads, count, -1, size), own_keys),
        tiles.query_positions[:, :, None] - tiles.positions[:, None],
        tiles.query_rows[:, :, None] == tiles.rows[:, None],
    )
    peak = jnp.maximum(stem.max(-1, keepdims=True), own.max(-1, keepdims=True))
    stem, own = jnp.exp(stem - peak), jnp.exp(own - peak)
    total = stem.sum(-1, keepdims=True) + own.sum(-1, keepdims=True)
    stem = contract("hqk,hkd->hqd", stem.reshape(cache_heads, tokens * group, -1), stem_values)
    own = contract(
        "htqk,htkd->htqd", own.reshape(cache_heads, count, -1, own.shape[-1]), own_values
    )
    mixed = (stem.reshape(queries.shape) + own.reshape(queries.shape)) / total
    return mixed.swapaxes(0, 1).reshape(tokens, -1)


@partial(jax.jit, static_argnums=0)
def end_block(style: Style, block: Mixer, x: Array, attended: list[Array]) -> Array:
    return mix(XLA, style, block, x, jnp.concatenate(attended))


@partial(jax.jit, static_argnums=(0, 1))
def enlarge(style: Style, slots: int, cache: Cache) -> Cache:
    def pad(part: Array) -> Array:
        heads = part.reshape(style.cache_heads, -1, style.head_size)
        extra = [(0, 0), (0, slots - heads.shape[1]), (0, 0)]
        return jnp.pad(heads, extra).reshape(-1, style.head_size)

    return Cache(*map(pad, cache))


@jax.jit
def select(x: Array, attended: list[Array], places: Array) -> tuple[Array, list[Array]]:
    return x[places], [jnp.concatenate(attended)[places]]


@partial(jax.jit, static_argnums=0)
def logits_of(
    style: Style, norm: Norm, table: Array, x: Array, rows: Array, tokens: Array | None
) -> Array:
    return logits(XLA, style, norm, table if tokens is None else table[tokens], x[rows])


def _places(style: Style, cache: Cache, slots: Array) -> Array:
    """The cache's lines for these slots, under each head."""
    starts = jnp.arange(style.cache_heads) * (len(cache.keys) // style.cache_heads)
    return starts.reshape(-1, *[1] * slots.ndim) + slots
