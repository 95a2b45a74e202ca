"""A GGUF file's weights and metadata, as llama.cpp loads them."""

from __future__ import annotations

import ctypes
import os
import weakref
from pathlib import Path

import llama_cpp

from logprobe.adapters.gguf_files import files_of
from logprobe.adapters.llamacpp.assertions import surviving_assertions
from logprobe.adapters.llamacpp.log import cause, collecting_errors
from logprobe.adapters.llamacpp.screening import screen
from logprobe.contract import LoadError
from logprobe.engine_local.loading.model_files import reading

_DAMAGE = ("failed to read", "file bounds", "end of file", "exceeds remaining")
"""What llama.cpp's reader says when a file ends too soon."""
_LONGEST_WINDOW = 2**28
"""llama.cpp reserves memory for a whole window at each step, and aborts if it gets none."""


class Model:
    """Freed once no context or tokenizer refers to it. Raises `LoadError`.

    With `repacks`, llama.cpp rearranges some quantised types for speed. It then rounds a token in
    one way when it is alone, and in another in a batch.
    """

    @surviving_assertions
    def __init__(
        self,
        path: Path,
        *,
        gpu_layers: int = -1,
        vocabulary_only: bool = False,
        repacks: bool = False,
    ) -> None:
        self.name = str(path)
        self.files = files_of(path)
        for file in self.files:
            screen(file.path)
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        options.n_gpu_layers = gpu_layers
        options.vocab_only = vocabulary_only
        options.use_extra_bufts = repacks
        # A mapped file that is written again would change the weights, or end the process.
        options.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        options.lazy_mode = llama_cpp.LLAMA_LAZY_MODE_OFF
        with reading(self.files), collecting_errors() as errors:
            handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), options)
            if handle:
                weakref.finalize(self, llama_cpp.llama_model_free, handle).atexit = False
        if not handle:
            if any(phrase in error for error in errors for phrase in _DAMAGE):
                raise LoadError(f"'{path}' is cut short or damaged: download or write it again.")
            raise LoadError(f"llama.cpp cannot load '{path}': {cause(errors)}.")
        self.handle = handle
        vocab = llama_cpp.llama_model_get_vocab(handle)
        if not vocab or llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise LoadError(f"'{path}' holds no vocabulary.")
        self.vocab = vocab
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        if vocabulary_only:
            return
        if (
            llama_cpp.llama_model_has_encoder(handle)
            or llama_cpp.llama_model_is_diffusion(handle)
            or self._setting("attention.causal") == "false"
        ):
            raise LoadError(f"'{path}' is not a causal language model.")
        if self._has_trained_head():
            raise LoadError(
                f"'{path}' is a classifier, whose head would be left out: "
                "only language models are served."
            )
        self.on_gpu: bool = gpu_layers != 0 and llama_cpp.llama_supports_gpu_offload()
        self.recurrent: bool = llama_cpp.llama_model_is_recurrent(
            handle
        ) or llama_cpp.llama_model_is_hybrid(handle)
        """Some layer folds the past into a state, which cannot be cut back to a prefix."""
        self.window: int = llama_cpp.llama_model_n_swa(handle)
        """The sliding window of the layers that have one, or 0."""
        if not 0 <= self.window <= _LONGEST_WINDOW:
            raise LoadError(f"'{path}' is damaged: its sliding window is impossibly long.")
        weights = llama_cpp.llama_model_n_params(handle)
        self.float32: bool = llama_cpp.llama_model_size(handle) >= 4 * weights
        self.quantised: bool = llama_cpp.llama_model_size(handle) < 2 * weights

    @property
    def trained_length(self) -> int | None:
        return llama_cpp.llama_model_n_ctx_train(self.handle) or None

    @property
    def short_rope_length(self) -> int | None:
        """For LongRoPE, the cache size above which llama.cpp rescales every position."""
        length = self._setting("rope.scaling.original_context_length")
        if length is None or self._setting("rope.scaling.type") not in (None, "longrope"):
            return None
        return int(length) or None

    def _has_trained_head(self) -> bool:
        """llama.cpp gives Qwen3-Reranker a head that only copies its rows for yes and no."""
        count = llama_cpp.llama_model_n_cls_out(self.handle)
        labels = [llama_cpp.llama_model_cls_label(self.handle, index) for index in range(count)]
        ranks = self._setting("pooling_type") == str(llama_cpp.LLAMA_POOLING_TYPE_RANK)
        return (ranks or any(labels)) and labels != [b"yes", b"no"]

    def _setting(self, name: str) -> str | None:
        return self.metadata(f"{self.metadata('general.architecture')}.{name}")

    def metadata(self, key: str) -> str | None:
        value = ctypes.create_string_buffer(256)
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), value, len(value))
        return None if size < 0 else value.value.decode(errors="replace")
