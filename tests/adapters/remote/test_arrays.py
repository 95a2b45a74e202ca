"""/v1/logprobs in front of other servers: what each can tell, and a refusal for the rest."""

import numpy as np
import pytest
import safetensors.numpy

from support import upstream_model as lm
from support.upstreams import OpenAi, Sglang, Vllm

ROUTE = "/v1/logprobs"


@pytest.mark.parametrize(("kind", "names_ids"), [(Vllm, False), (Sglang, True)])
def test_arrays_come_from_the_upstreams_lists(kind, names_ids, behind):
    client, _ = behind(kind)
    ids = lm.encode("The cat sat on")
    sequences, starts = [ids, [*ids[:-1], 70, 71]], [1, len(ids) - 1]
    places = [
        (s, at) for s, start in zip(sequences, starts, strict=True) for at in range(start, len(s))
    ]
    rows = np.array([lm.true_row(s[:at]) for s, at in places])
    named = np.random.default_rng(0).integers(60, 90, (len(rows), 2))
    body = {"sequences": sequences, "start": starts, "top_k": 3}
    naming = {"token_ids": [named[:-2].tolist(), named[-2:].tolist()]}
    found = safetensors.numpy.load(
        client.post(ROUTE, json=body | (naming if names_ids else {})).content
    )
    own = [row[s[at]] for row, (s, at) in zip(rows, places, strict=True)]
    assert found["logprobs"] == pytest.approx(own, abs=1e-5)
    assert found["top_logprobs"] == pytest.approx(-np.sort(-rows)[:, :3], abs=1e-5)
    if names_ids:
        assert found["named_logprobs"] == pytest.approx(
            np.take_along_axis(rows, named, 1), abs=1e-5
        )
    else:
        assert client.refusal(ROUTE, **body, **naming)[:2] == (400, "token_ids")
    hot = {"logprobs_mode": "scaled_logprobs", "temperature": 2}
    assert client.refusal(ROUTE, **body, **hot)[:2] == (400, "logprobs_mode")


def test_a_hosted_api_takes_no_ids(behind):
    client, _ = behind(OpenAi, echo=True)
    assert client.refusal(ROUTE, sequences=[[1, 2]])[:2] == (400, "model")
    assert client.refusal("/generate", text="a")[:2] == (400, "model")
    assert client.refusal("/inference/v1/generate", token_ids=[1])[:2] == (400, "token_ids")
