"""The Triton programs. kernels.py launches them, and twins.py says what each computes.

Nothing that changes from step to step is an argument, since Triton would compile for its value.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def add_and_norm(
    state: tl.tensor,
    change: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    places = tl.program_id(0).to(tl.int64) * SIZE + columns
    row = tl.load(state + places, inside, 0.0) + tl.load(change + places, inside, 0.0).to(
        tl.float32
    )
    tl.store(state + places, row, inside)
    row *= tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon)
    row *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    tl.store(out + places, row.to(out.dtype.element_ty), inside)


@triton.jit
def gate(both: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    gates = tl.load(both + 2 * row * SIZE + columns, inside, 0.0).to(tl.float32)
    values = tl.load(both + (2 * row + 1) * SIZE + columns, inside, 0.0).to(tl.float32)
    result = gates * tl.sigmoid(gates) * values
    tl.store(out + row * SIZE + columns, result.to(out.dtype.element_ty), inside)


@triton.jit
def place_heads(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    norms: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    depths: tl.tensor,
    slots: tl.tensor,
    epsilon: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    NORMED: tl.constexpr,
    ROTATES: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    low = tl.arange(0, SIZE // 2)
    high = low + SIZE // 2
    own = qkv + (token * (HEADS + 2 * KEY_HEADS) + head) * SIZE
    a, b = tl.load(own + low).to(tl.float32), tl.load(own + high).to(tl.float32)
    if NORMED:
        factor = tl.rsqrt(tl.sum(a * a + b * b, 0) / SIZE + epsilon)
        weight = norms + tl.where(head < HEADS, 0, SIZE)
        a *= factor * tl.load(weight + low).to(tl.float32)
        b *= factor * tl.load(weight + high).to(tl.float32)
    if ROTATES:
        angles = tl.load(depths + token) * (SIZE // 2) + low
        c, s = tl.load(cos + angles), tl.load(sin + angles)
        a, b = a * c - b * s, b * c + a * s
    first, second = a.to(qkv.dtype.element_ty), b.to(qkv.dtype.element_ty)
    if head < HEADS:
        tl.store(own + low, first)
        tl.store(own + high, second)
    else:
        place = (tl.load(slots + token) * KEY_HEADS + head - HEADS) * SIZE
        tl.store(keys + place + low, first)
        tl.store(keys + place + high, second)
        whole = tl.arange(0, SIZE)
        tl.store(values + place + whole, tl.load(own + KEY_HEADS * SIZE + whole))


@triton.jit
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    paths: tl.tensor,
    scale: float,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, key_head = tiles + tl.program_id(0) * 5, tl.program_id(1)
    path, token, depth = paths + tl.load(tile), tl.load(tile + 1), tl.load(tile + 2).to(tl.int32)
    first, count = tl.load(tile + 3).to(tl.int32), tl.load(tile + 4).to(tl.int32)
    lanes, dims = tl.arange(0, TILE), tl.arange(0, SIZE)[None, :]
    steps = (first + lanes) // GROUP
    heads = key_head * GROUP + (first + lanes) % GROUP
    used = (lanes < count)[:, None]
    places = ((token + steps) * (GROUP + 2) * KEY_HEADS + heads) * SIZE
    queries = tl.load(qkv + places[:, None] + dims, used, 0.0)

    # Finite, since a window can hide a whole block from some of the queries.
    peak = tl.full([TILE], -3e38, tl.float32)
    total, mixed = tl.zeros([TILE], tl.float32), tl.zeros([TILE, SIZE], tl.float32)
    end = tl.where(count > 0, depth + (first + count + GROUP - 1) // GROUP, 0)
    for start in range(tl.maximum(0, depth + first // GROUP + 1 - WINDOW), end, BLOCK):
        key_depths = start + tl.arange(0, BLOCK)
        real = key_depths < end
        found = ((tl.load(path + key_depths, real, 0) * KEY_HEADS + key_head) * SIZE)[
            :, None
        ] + dims
        block = tl.load(keys + found, real[:, None], 0.0)
        scores = tl.dot(queries, tl.trans(block), input_precision="ieee") * scale
        distance = (depth + steps)[:, None] - key_depths[None, :]
        scores = tl.where((distance >= 0) & (distance < WINDOW), scores, float("-inf"))
        most = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp(peak - most), tl.exp(scores - most[:, None])
        total, peak = total * fade + tl.sum(weights, 1), most
        block = tl.load(values + found, real[:, None], 0.0)
        mixed = mixed * fade[:, None] + tl.dot(
            weights.to(block.dtype), block, input_precision="ieee"
        )
    mixed /= tl.where(used, total[:, None], 1.0)
    places = ((token + steps) * GROUP * KEY_HEADS + heads) * SIZE
    tl.store(out + places[:, None] + dims, mixed.to(out.dtype.element_ty), used)


@triton.jit
def log_softmax(rows: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * SIZE
    peaks, totals = tl.full([BLOCK], -3e38, tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        some = tl.load(rows + first + columns, columns < SIZE, float("-inf"))
        most = tl.maximum(peaks, some)
        totals, peaks = totals * tl.exp(peaks - most) + tl.exp(some - most), most
    peak = tl.max(peaks, 0)
    log_total = tl.log(tl.sum(totals * tl.exp(peaks - peak), 0))
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        some = tl.load(rows + first + columns, columns < SIZE, 0.0)
        tl.store(out + first + columns, (some - peak) - log_total, columns < SIZE)


@triton.jit
def ranks(
    rows: tl.tensor,
    which: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    item = tl.program_id(0)
    row, token = rows + tl.load(which + item) * SIZE, tl.load(ids + item)
    target, counts = tl.load(row + token), tl.zeros([BLOCK], tl.int32)
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        some = tl.load(row + columns, columns < SIZE, float("-inf"))
        counts += ((some > target) | ((some == target) & (columns < token))).to(tl.int32)
    tl.store(out + item, 1 + tl.sum(counts, 0).to(tl.int64))
