"""Faults planted in a model's blocks, as a wrong family file or a wrong kernel would have them."""

from dataclasses import replace

from logprobe.engine_local.models.blocks import Parallel
from logprobe.engine_local.models.ops import Attention


def _rope_scale(op):
    """The slower half of the frequencies, as Llama 3 scales them: near tokens hardly feel it."""
    if op.rope is None:
        return op
    own = op.rope.frequencies
    half = sum(map(bool, own)) // 2
    return replace(
        op, rope=replace(op.rope, frequencies=(*own[:half], *(f / 8 for f in own[half:])))
    )


def _window(op):
    return op if op.window is None else replace(op, window=op.window + 1)


def _swapped_heads(op):
    def swap(rows):
        order = [op.heads - 1, *range(1, op.heads - 1), 0]
        return rows.unflatten(0, (op.heads, -1))[order].flatten(0, 1)

    return replace(op, query=replace(op.query, weight=op.query.weight.map(swap)))


FAULTS = {"rope scale": _rope_scale, "window": _window, "swapped heads": _swapped_heads}


def planted(model, fault):
    """With the fault in each attention op, or None if the model has no place for it."""
    changed, found = {}, []

    def block(old):
        op = old.op
        if isinstance(op, Parallel):
            op = Parallel(tuple(map(block, op.blocks)))
        elif isinstance(op, Attention):
            faulty = FAULTS[fault](op)
            found.append(faulty is not op)
            op = changed[id(old.op)] = replace(faulty, keys_from=changed.get(id(op.keys_from)))
        return replace(old, op=op)

    blocks = tuple(map(block, model.blocks))
    return replace(model, blocks=blocks) if any(found) else None
