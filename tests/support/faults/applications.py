"""Faults in formats, tool calls, responses and embeddings."""

import numpy as np

from logprobe.contract.backend import Embeddings
from logprobe.openai_layer import create_app
from support.faults import edit, fault
from support.faults.ignored import ignore
from support.toy import toy_logits
from support.wire import Scripted

RESPONSES = "/v1/responses"

ignore("*.structured.choice-and-regex", "structured_outputs")


@fault("chat.tools.required")
def answers_in_place_of_a_call(call):
    if not call.get("tools"):
        return call.forward()
    return call.forward("tools", "tool_choice", structured_outputs={"choice": ["Seven"]})


@edit("chat.structured.emoji")
def forced_fragments_are_replaced(call, answer):
    for logprobs in answer.logprobs if call.get("response_format") else ():
        for entry in logprobs["content"]:
            if entry["token"].startswith("bytes:"):
                for item in (entry, *entry["top_logprobs"]):
                    item["bytes"] = list(bytes(item["bytes"]).decode(errors="replace").encode())


@fault("chat.structured.keywords")
def skips_a_keyword(call):
    if shape := call.get("response_format"):
        shape["json_schema"]["schema"]["properties"].get("a", {}).pop("uniqueItems", None)
    return call.forward()


@fault("chat.structured.raw-values")
def masked_values(call):
    masked = {"logprobs_mode": "processed_logprobs"} if call.get("structured_outputs") else {}
    return call.forward(**masked)


@edit("chat.tools.parts")
def calls_are_labelled_as_answers(call, answer):
    for logprobs in answer.logprobs:
        for entry in logprobs["content"]:
            entry["part"] = "answer"


@fault("responses.entries", path=RESPONSES)
def responses_ignore_logprobs(call):
    return call.forward("include", "top_logprobs")


@edit("responses.stream", path=RESPONSES)
def deltas_have_no_entries(call, answer):
    for event in answer.docs:
        if "delta" in event:
            event["logprobs"] = []


@fault("responses.unknown-state", path=RESPONSES)
def forgets_the_conversation(call):
    return call.forward("previous_response_id")


class ToyEmbedder(Scripted):
    def __init__(self):
        super().__init__(embeddings=True, chat=False, completions=False)

    async def embed(self, texts, dimensions=None):
        vectors = [toy_logits(list(text.encode()))[: dimensions or 8] for text in texts]
        return Embeddings(np.array(vectors), sum(map(len, texts)))


def embedding_app():
    return create_app({"toy": ToyEmbedder()})


@edit("embeddings.same-vector", path="/v1/embeddings", app=embedding_app)
def padding_is_pooled(call, answer):
    for item in answer.doc["data"][1:]:
        item["embedding"] = [0.9 * value for value in item["embedding"]]


@edit("embeddings.envelope", path="/v1/embeddings", app=embedding_app)
def padding_is_counted(call, answer):
    answer.doc["usage"]["prompt_tokens"] += len(answer.doc["data"]) - 1


@edit("responses.envelope", path=RESPONSES)
def a_cut_response_has_no_usage(call, answer):
    answer.doc.get("usage", {}).update(output_tokens=0)


@edit("responses.events", path=RESPONSES)
def the_closing_event_has_no_entries(call, answer):
    for event in answer.docs:
        if event.get("type") == "response.output_text.done":
            event["logprobs"] = []
