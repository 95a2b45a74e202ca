"""The traps of answering questions and of ranking documents."""

from support.faults import edit, fault

DECISIONS, RERANK = "/v1/decisions", "/v1/rerank"


@edit("decisions.reply.layout", path=DECISIONS)
def levels_count_from_one(call, answer):
    answer.doc["answers"][-1]["score"] += 1


@fault("decisions.questions.independent", path=DECISIONS)
def the_model_sees_the_name(call):
    named = [q | {"instructions": q["name"] + q["instructions"]} for q in call.get("questions")]
    return call.forward(questions=named)


@fault("decisions.options.refused", path=DECISIONS)
def repeats_are_dropped(call):
    first, *rest = call.get("questions")
    if not rest:
        first["choices"] = list({each["value"]: each for each in first["choices"]}.values())
    return call.forward(questions=[first, *rest])


@fault("decisions.values.same-as-likelihood", path=DECISIONS)
def the_input_is_cut(call):
    return call.forward(input=call.get("input")[:10])


@fault("decisions.orders.averaged", path=DECISIONS)
def ignores_orders(call):
    return call.forward("orders")


@edit("systemone.same-as-decisions", path="/v1/systemone")
def confidence_is_the_top_probability(call, answer):
    team = answer.doc["answers"]["team"]
    team["confidence"] = max(team["probabilities"].values()) / 2


@edit("rerank.reply.layout", path=RERANK)
def indexes_are_ranks(call, answer):
    for rank, result in enumerate(reversed(answer.doc["results"])):
        result["index"] = rank % 2


@edit("rerank.values.same-alone", path=RERANK)
def scores_are_shares_of_the_request(call, answer):
    for result in answer.doc["results"]:
        result["relevance_score"] /= len(call.get("documents"))


@edit("rerank.documents.cut", path=RERANK)
def cuts_in_silence(call, answer):
    answer.doc["truncated_documents"] = []
