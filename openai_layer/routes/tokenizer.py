"""The tokenizer's routes, in vLLM's shapes and at the root, where lm-eval looks for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from logprobe.contract import (
    Backend,
    ChatPrompt,
    Job,
    Tokenizer,
    UnsupportedError,
)
from logprobe.contract.threads import in_thread
from logprobe.openai_layer.catalog import Catalog
from logprobe.openai_layer.errors import json_response, renaming
from logprobe.openai_layer.openapi import request_body
from logprobe.openai_layer.pipeline.entries import spell
from logprobe.openai_layer.pipeline.image_urls import read_images
from logprobe.openai_layer.pipeline.rendering import written
from logprobe.openai_layer.schemas.parsing import parse, prepare
from logprobe.openai_layer.schemas.replies import Detokenized, Tokenized, TokenizerInfo
from logprobe.openai_layer.schemas.requests import DetokenizeRequest, TokenizeRequest

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def add_tokenizer_routes(router: APIRouter, catalog: Catalog) -> None:
    @router.post(
        "/tokenize",
        tags=["Tokenizer"],
        response_model=Tokenized,
        openapi_extra=request_body(
            TokenizeRequest,
            {
                "A text": {"prompt": "Hello, world", "return_token_strs": True},
                "A chat": {"messages": [{"role": "user", "content": "Hello"}]},
            },
        ),
    )
    async def tokenize(request: Request) -> Response:
        """The ids that the model would see for a `prompt` or for `messages`."""
        body = await parse(request, TokenizeRequest, catalog.settings)
        model = catalog.find(body.model)
        prompt = await prepare(request, body.context, await read_images(body.messages, model))
        with renaming({"prompt": "messages"} if isinstance(prompt, ChatPrompt) else {}):
            model.backend.capabilities.check(Job(prompt=prompt))
            ids = await model.backend.tokenize(prompt)
        return await prepare(request, _tokenized, ids, model.backend, body.return_token_strs)

    @router.post(
        "/detokenize",
        tags=["Tokenizer"],
        response_model=Detokenized,
        openapi_extra=request_body(DetokenizeRequest, {"Three ids": {"tokens": [72, 73, 74]}}),
    )
    async def detokenize(request: Request) -> Response:
        """The text of token ids, control tokens included."""
        body = await parse(request, DetokenizeRequest, catalog.settings)
        backend = catalog.find(body.model).backend
        tokenizer = _tokenizer(backend, "model")
        vocabulary = replace(backend.capabilities, vocab_size=len(tokenizer.pieces))
        await prepare(request, vocabulary.check_ids, body.tokens, "tokens")
        return json_response({"prompt": await in_thread(tokenizer.decode, body.tokens)})

    @router.get("/tokenizer_info", tags=["Tokenizer"], response_model=TokenizerInfo)
    async def tokenizer_info(model: str | None = None) -> Response:
        """The special tokens and the chat template."""
        backend = catalog.find(model).backend
        tokenizer = _tokenizer(backend, "model")
        return json_response(
            {
                **{role: tokenizer.special_tokens.get(role) for role in _ROLES},
                "chat_template": tokenizer.chat_template,
                "model_max_length": backend.capabilities.context_length,
            }
        )


def _tokenized(ids: Sequence[int], backend: Backend, spelled: bool) -> Response:
    spellings = None
    if spelled:
        pieces = _tokenizer(backend, "return_token_strs").pieces
        spellings = written(spell(pieces[token]) for token in ids)
    return json_response(
        {
            "count": len(ids),
            "max_model_len": backend.capabilities.context_length,
            "tokens": written(map(int, ids)),
            "token_strs": spellings,
        }
    )


def _tokenizer(backend: Backend, param: str) -> Tokenizer:
    if backend.tokenizer is None:
        raise UnsupportedError("This model does not expose its tokenizer.", param=param)
    return backend.tokenizer
