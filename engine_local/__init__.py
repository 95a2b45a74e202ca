"""The engine: a prefix tree, a scheduler and a sampler over any `Runner`. Needs only numpy.

`logprobe.engine_local.pytorch` has the runners for transformers models.
"""

from logprobe.engine_local.engine import Engine
from logprobe.engine_local.runner import FunctionRunner
from logprobe.engine_local.worker import EngineModel

__all__ = ["Engine", "EngineModel", "FunctionRunner"]
