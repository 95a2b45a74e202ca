"""Faults of errors, request parsing, the model list and the tokenizer's routes."""

from support.faults import edit, fault
from support.relay import Answer

MODELS = "/v1/models"


def _refusal(message):
    return Answer(400, [{"error": {"message": message, "type": "x", "param": None, "code": None}}])


@fault("*.errors.bad-input")
def bad_input_is_a_500(call):
    answer = call.forward()
    answer.status = 500 if answer.status == 400 else answer.status
    return answer


@fault("errors.envelope.shape")
def code_is_an_integer(call):
    answer = call.forward()
    answer.doc.get("error", {})["code"] = answer.status
    return answer


@fault("errors.codes.as-openai")
def errors_name_no_param(call):
    answer = call.forward()
    answer.doc.get("error", {})["param"] = None
    return answer


@fault("*.errors.context-length")
def limit_is_cut_silently(call):
    return call.forward(max_tokens=min(call.get("max_tokens"), 16))


@fault("*.requests.strict-types")
def strings_become_numbers(call):
    return call.forward(temperature=float(call.get("temperature")))


@fault("*.requests.neutral-fields")
def null_is_refused(call):
    return _refusal("null") if None in call.body.values() else call.forward()


@fault("*.requests.content-type")
def json_content_type_is_required(call):
    json = call.handler.headers.get("content-type") == "application/json"
    return call.forward() if json else _refusal("Unsupported media type")


@fault("models.name.optional")
def model_is_required(call):
    return call.forward() if call.get("model") else _refusal("model is required")


@edit("models.list.shape", path=MODELS)
def no_owner(call, answer):
    del answer.doc["data"][0]["owned_by"]


@edit("models.card.by-id", path=f"{MODELS}/toy")
def another_card(call, answer):
    answer.doc["id"] = "other"


@edit("models.card.capabilities", path=MODELS)
def no_capabilities(call, answer):
    del answer.doc["data"][0]["capabilities"]


@fault("models.card.truthful")
def refuses_what_it_offers(call):
    return _refusal("no") if "prompt_logprobs" in call.body else call.forward()


@fault("server.health.ok", path="/health")
def unhealthy(call):
    return Answer(503, [{}])


@edit("tokenizer.tokenize.text", "tokenizer.tokenize.messages", path="/tokenize")
def another_tokenizer(call, answer):
    answer.doc["tokens"].append(1)
    answer.doc["count"] += 1


@edit("tokenizer.detokenize.round-trip", path="/detokenize")
def text_under_another_name(call, answer):
    answer.doc["text"] = answer.doc.pop("prompt")


@edit("tokenizer.info.eos-token", path="/tokenizer_info")
def no_eos_token(call, answer):
    del answer.doc["eos_token"]


@edit("tokenizer.info.special-tokens", path="/tokenizer_info")
def a_bos_that_the_vocabulary_lacks(call, answer):
    answer.doc["bos_token"] = "<s>"


@edit("*.stream.envelope")
def each_chunk_has_its_own_id(call, answer):
    for place, chunk in enumerate(answer.docs):
        chunk["id"] += "0" * place


@edit("models.card.vocabulary", path=MODELS)
def control_tokens_are_not_counted(call, answer):
    answer.doc["data"][0]["capabilities"]["vocab_size"] -= 2


@fault("chat.requests.client-habits")
def a_message_has_only_openais_fields(call):
    extra = any(message.keys() - {"role", "content"} for message in call.get("messages"))
    return _refusal("Extra inputs are not permitted") if extra else call.forward()
