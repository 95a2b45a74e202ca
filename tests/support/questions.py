"""Questions for /v1/decisions, and their answers worked out from prompts written by hand."""

import numpy as np

from support.toy import ToyTokenizer, toy_logprobs

DECISIONS = "/v1/decisions"
LEAD = "The answer is"


def predicate(instructions="Cat?", **fields):
    return {"type": "predicate", "instructions": instructions, **fields}


def choice(*values, instructions="Which?"):
    choices = [value if isinstance(value, dict) else {"value": value} for value in values]
    return {"type": "choice", "instructions": instructions, "choices": choices}


def score(*labels):
    return {"type": "score", "instructions": "How?", "levels": [{"label": x} for x in labels]}


def shares_of(answer):
    if answer["type"] == "predicate":
        return [answer["probability"], 1 - answer["probability"]]
    return [each["probability"] for each in answer["probabilities"]]


def softmax(values):
    return np.exp(values - np.logaddexp.reduce(values))


def toy_turn(text):
    return f"<|start|>user\n{text}<|end|>\n<|start|>assistant\n"


def logprobs_after(prompt, endings, encode=None, rows=toy_logprobs):
    """Of each ending after `prompt`, whose tokens it must leave as they are."""
    encode = encode or ToyTokenizer().encode
    start, values = len(encode(prompt)), []
    for ending in endings:
        ids = encode(prompt + ending)
        assert ids[:start] == encode(prompt)
        values.append(rows(ids)[np.arange(start, len(ids)) - 1, ids[start:]].sum())
    return np.array(values)


def assert_answer(answer, logprobs, tolerance=1e-4):
    """In logs, since most of the toy's shares are next to nothing."""
    total = np.logaddexp.reduce(logprobs)
    found = shares_of(answer)[: 1 if answer["type"] == "predicate" else None]
    np.testing.assert_allclose(np.log(found), (logprobs - total)[: len(found)], atol=tolerance)
    np.testing.assert_allclose(answer["total_logprob"], total, atol=tolerance)
