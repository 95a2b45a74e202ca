"""What all torch runners share: a hidden state for each node, and a head in bounded memory."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from logprobe.contract.rows import Ints
from logprobe.engine_local.budget import CacheSize
from logprobe.engine_local.packing import Packed, wanted_slots
from logprobe.engine_local.pytorch.arrays import arrays_for
from logprobe.engine_local.pytorch.network import Network
from logprobe.engine_local.runner import Runner, Segment, Step

# glibc maps blocks of 32 MiB and more afresh each time, and the page faults cost more than the
# softmax does.
_CPU_LOGITS_BYTES = 30 * 2**20
_GPU_LOGITS_BYTES = 256 * 2**20
_LEAST_STEP = 128

_log = logging.getLogger("logprobe.engine")


class HiddenRunner(Runner):
    """Keeps the head's input by slot, so that any cached node's row costs the head alone."""

    def __init__(self, network: Network, cache: CacheSize) -> None:
        self.network = network
        self.arrays = arrays_for(network.device)
        self.vocab_size = network.vocab_size
        self.context_length, self.slots = cache.context_length, cache.slots
        on_cpu = network.device.type == "cpu"
        self.step_tokens = 512 if on_cpu else 4096
        budget = _CPU_LOGITS_BYTES if on_cpu else _GPU_LOGITS_BYTES
        self.head_rows = max(1, budget // (4 * self.vocab_size))
        self._full_sizes = self.step_tokens, self.head_rows
        self._hidden = torch.empty(
            self.slots, network.hidden_size, dtype=network.hidden_dtype, device=network.device
        )

    @abstractmethod
    def forward(self, segments: Sequence[Segment], batch: Packed) -> Tensor:
        """The head's input, [n, hidden], for the segments' new nodes, which `batch` holds."""

    def run(self, step: Step) -> Iterator[tuple[Ints, Tensor]]:
        if step.batch is not None:
            self._compute(step.segments, step.batch)
        for slots in wanted_slots(step, self.head_rows):
            yield slots, self._logits(slots)

    def shrink(self, error: Exception) -> bool:
        if not isinstance(error, torch.OutOfMemoryError):
            if self.network.device.type == "cuda":
                # Raises if the error has spoilt the device for good, which stops the engine.
                torch.cuda.synchronize(self.network.device)
            return False
        if self.step_tokens <= _LEAST_STEP:
            # Smaller steps did not help, so one request is at fault and the others need not pay.
            self.step_tokens, self.head_rows = self._full_sizes
            return False
        self.step_tokens, self.head_rows = self.step_tokens // 2, max(1, self.head_rows // 2)
        _log.warning("Memory ran out, so steps are now %d tokens.", self.step_tokens)
        return True

    @torch.inference_mode()
    def _compute(self, segments: Sequence[Segment], batch: Packed) -> None:
        hidden = self.forward(segments, batch)
        self.arrays.require(hidden.isfinite().all())
        self._hidden[self.arrays.put(batch.slots)] = hidden

    @torch.inference_mode()
    def _logits(self, slots: Ints) -> Tensor:
        return self.network.head(self._hidden[self.arrays.put(slots)])
