"""Prompts that begin alike share the rendering of their rows, and must each get their own."""

import pytest
from fastapi.testclient import TestClient

from logprobe.openai_layer import create_app
from support.toy import toy_backend, toy_logprobs


def test_each_prompt_of_a_request_has_its_own_rows():
    prompts = [
        [1, 2, 3, 4],
        [1, 2, 3, 5],
        [1, 2],
        [9, 2, 3, 4],
        [9],
        [9, 2, 3, 4, 6],
        [9, 2, 3, 4, 6],
    ]
    body = {"echo": True, "logprobs": 2, "max_tokens": 0, "return_tokens_as_token_ids": True}
    reply = TestClient(create_app({"toy": toy_backend()})).post(
        "/v1/completions", json=body | {"prompt": prompts}
    )
    for ids, choice in zip(prompts, reply.json()["choices"], strict=True):
        expected = [
            pytest.approx({f"token_id:{i}": row[i] for i in (token, *row.argsort()[-2:])}, abs=1e-5)
            for token, row in zip(ids[1:], toy_logprobs(ids), strict=False)
        ]
        assert choice["logprobs"]["top_logprobs"] == [None, *expected]
