"""A server whose model only embeds, through OpenAI's route for that."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from logprobe.adapters.huggingface.embeddings import OnlyEmbeds
from logprobe.adapters.remote.failures import nonsense, reading
from logprobe.adapters.remote.identity import Choices, hosted_model
from logprobe.adapters.remote.upstream import Upstream
from logprobe.contract.backend import Embeddings


class EmbeddingProxy(OnlyEmbeds):
    def __init__(self, upstream: Upstream, choices: Choices) -> None:
        """Raises unless the upstream embeds a word."""
        super().__init__(context_length=None)
        self._upstream, self._url = upstream, f"{upstream.api}/embeddings"
        self._routing = {"provider": choices.routing()} if choices.provider else {}
        with reading():
            self.name = hosted_model(upstream, choices)
            (item,) = upstream.call_blocking(self._url, self._body(["a"], None))["data"]
            float(item["embedding"][0])

    async def embed(self, texts: Sequence[str], dimensions: int | None = None) -> Embeddings:
        reply = await self._upstream.call(self._url, self._body(texts, dimensions))
        with reading():
            items = sorted(reply["data"], key=lambda item: item["index"])
            tokens = reply["usage"]["prompt_tokens"]
            if [item["index"] for item in items] != list(range(len(texts))):
                raise nonsense("embeddings of other texts than it was given")
            if type(tokens) is not int or not 0 <= tokens < 2**40:
                raise nonsense("no count of its tokens")
            return Embeddings(np.array([item["embedding"] for item in items], np.float32), tokens)

    async def aclose(self) -> None:
        await self._upstream.release()
        self._upstream.close()

    def _body(self, texts: Sequence[str], dimensions: int | None) -> dict[str, object]:
        body = {"model": self.name, "input": list(texts), "encoding_format": "float"}
        return {**body, **self._routing, **({"dimensions": dimensions} if dimensions else {})}
