"""Functions of ggml, the library under llama.cpp, for which the bindings have no wrappers."""

from __future__ import annotations

import ctypes
from typing import Any

from llama_cpp import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

_library = llama_cpp._lib
if not hasattr(_library, "ggml_type_name"):  # Windows does not search a library's imports
    _library = load_shared_library("ggml-base", llama_cpp._base_path)


def function(name: str, result: Any, *arguments: Any) -> Any:
    """The function of that name, given the C types of its result and of its arguments."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, _library))
