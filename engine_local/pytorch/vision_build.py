"""Chooses the fastest runner that gives a vision model's own numbers."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from logprobe.contract import LoadError, Readout, Task
from logprobe.contract.rows import Floats
from logprobe.contract.token_model import PlacedImage
from logprobe.engine_local.engine import Engine
from logprobe.engine_local.probe import UnfitError, row_errors
from logprobe.engine_local.pytorch.build import build_runner, require_close
from logprobe.engine_local.pytorch.network import Network
from logprobe.engine_local.pytorch.sizing import plan_budget
from logprobe.engine_local.pytorch.tree_runner import text_attention
from logprobe.engine_local.pytorch.vision import Vision, tensors
from logprobe.engine_local.pytorch.vision_runners import VisionPlainRunner, VisionTreeRunner
from logprobe.engine_local.runner import Runner

_log = logging.getLogger("logprobe.engine")


@dataclass(frozen=True)
class Sample:
    """A prompt that holds images and ends in text. `inputs` are a plain forward's arguments."""

    ids: Sequence[int]
    images: tuple[PlacedImage, ...]
    inputs: Mapping[str, Any]


@torch.inference_mode()
def build_vision_runner(
    model: Any, sample: Sample, *, max_model_len: int | None = None, cache_gb: float | None = None
) -> Runner:
    """A runner that was checked on text and on `sample`, or else one that takes text alone."""
    model.eval()
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        text_attention(model, "eager")  # the fused kernel drops the cap without a word
    own_attention = config._attn_implementation
    network, vision = Network(model), Vision(model)
    budget = plan_budget(model, max_model_len, cache_gb)

    @functools.cache
    def reference(ids: tuple[int, ...] | None) -> Floats:
        """Of `ids`, or else of the text after the sample's images."""
        inputs = sample.inputs if ids is None else {"input_ids": [ids]}
        before = text_attention(model, own_attention)
        logits = model(**tensors(inputs, model), use_cache=False).logits[0]
        text_attention(model, before)
        rows = logits[sample.images[-1].end - 1 : -1] if ids is None else logits
        return np.asarray(rows.float().log_softmax(dim=-1).cpu())

    candidates: dict[str, Callable[[], Runner]] = {
        "The prefix tree": lambda: VisionTreeRunner(network, budget, vision),
        "The model's own cache": lambda: VisionPlainRunner(
            network, budget, vision, keep_state=True
        ),
        "A plain forward": lambda: VisionPlainRunner(network, budget, vision, keep_state=False),
    }
    for name, make in candidates.items():
        try:
            runner = make()
            require_close(row_errors(runner, reference), network.dtype)
            require_close(_image_errors(runner, sample, reference(None)), network.dtype)
        except LoadError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, UnfitError) else f"it fails with {error!r}"
            _log.warning("%s cannot serve %s with images: %s.", name, type(model).__name__, reason)
            text_attention(model, own_attention)
        else:
            return runner
    return build_runner(model, max_model_len=max_model_len, cache_gb=cache_gb)


def _image_errors(runner: Runner, sample: Sample, plain: Floats) -> Floats:
    """The last token comes in a step of its own, as it would when decoding."""
    if len(sample.ids) > runner.context_length:
        raise UnfitError(f"the check needs a context of {len(sample.ids)} tokens")
    engine, first = Engine(runner), sample.images[-1].end
    engine.run([Task(ids=sample.ids[:-2], images=sample.images)])
    engine.run([Task(ids=sample.ids[:-1], images=sample.images)])
    readout = Readout(min(8, runner.vocab_size))
    task = Task(ids=sample.ids, images=sample.images, prompt_logprobs=readout, score_from=first)
    rows = engine.run([task])[0].prompt_rows
    if rows is None:
        raise UnfitError("it gave no scores")
    errors: Floats = np.abs(rows.top_logprobs - np.take_along_axis(plain, rows.top_ids, axis=1))
    return np.asarray(errors.mean(axis=1))
