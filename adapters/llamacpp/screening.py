"""Refuses the GGUF files that llama.cpp would accept, and then crash or hang on.

It reads them with llama.cpp's own reader, which works without torch or the gguf package.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from logprobe.adapters.llamacpp.ggml import function
from logprobe.adapters.llamacpp.log import collecting_errors
from logprobe.contract import LoadError

_NOT_WEIGHTS = (b"i8", b"i16", b"i32", b"i64", b"f64", b"q8_1", b"q8_K")
"""The types for which ggml has no product. It would call a null pointer."""
_INDEX_TABLES = (b"d2t", b".ffn_gate_tid2eid.weight")
"""How the names end of the tensors that rightly hold integers: a draft's ids, and fixed routes."""
_STRING, _ARRAY = 8, 9


class _Options(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


_open = function("gguf_init_from_file", c_void_p, c_char_p, _Options)
_close = function("gguf_free", None, c_void_p)
_tensor_count = function("gguf_get_n_tensors", c_int64, c_void_p)
_tensor_name = function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
_tensor_type = function("gguf_get_tensor_type", c_int, c_void_p, c_int64)
_type_name = function("ggml_type_name", c_char_p, c_int)
_find_key = function("gguf_find_key", c_int64, c_void_p, c_char_p)
_value_type = function("gguf_get_kv_type", c_int, c_void_p, c_int64)
_text = function("gguf_get_val_str", c_char_p, c_void_p, c_int64)
_item_type = function("gguf_get_arr_type", c_int, c_void_p, c_int64)
_item_count = function("gguf_get_arr_n", c_size_t, c_void_p, c_int64)
_item_text = function("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)


def screen(path: Path) -> None:
    """Raises `LoadError`. A header that cannot be read is left for llama.cpp to report."""
    with collecting_errors():
        header = _open(os.fsencode(path), _Options(no_alloc=True))
    if not header:
        return
    try:
        fault = _fault_in_tensors(header) or _fault_in_vocabulary(header)
    finally:
        _close(header)
    if fault:
        raise LoadError(f"'{path}' is damaged: {fault}.")


def _fault_in_tensors(header: int) -> str | None:
    for index in range(_tensor_count(header)):
        name, kind = _tensor_name(header, index), _type_name(_tensor_type(header, index))
        if kind in _NOT_WEIGHTS and not name.endswith(_INDEX_TABLES):
            shown = name.decode(errors="replace")
            return f"llama.cpp cannot multiply its tensor {shown!r}, of the type {kind.decode()}"
    return None


def _fault_in_vocabulary(header: int) -> str | None:
    """RWKV's tokenizer loops for ever at a byte that starts a token but is none itself.

    So each of the 256 bytes must be a token, as it is in RWKV's own vocabulary.
    """
    kind, tokens = (_find_key(header, b"tokenizer.ggml." + key) for key in (b"model", b"tokens"))
    if min(kind, tokens) < 0 or _value_type(header, kind) != _STRING:
        return None
    if _text(header, kind) != b"rwkv" or _value_type(header, tokens) != _ARRAY:
        return None
    count = _item_count(header, tokens) if _item_type(header, tokens) == _STRING else 0
    spellings = {_item_text(header, tokens, index) for index in range(count)}
    # Its tokens are spelt as Python's bytes are.
    if all(repr(bytes([byte]))[2:-1].encode() in spellings for byte in range(256)):
        return None
    return "its vocabulary is marked as RWKV's, but lacks a token for some byte"
