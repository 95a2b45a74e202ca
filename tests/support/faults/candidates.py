"""The traps of choosing among labels."""

import math

from support.faults import edit, fault

PATH = "/v1/likelihood"


@edit("likelihood.reply.layout", path=PATH)
def only_the_first_token_counts(call, answer):
    for candidate in answer.doc["candidates"]:
        candidate["logprob"] = candidate["tokens"][0]["logprob"]


@fault("likelihood.values.same-as-echo", path=PATH)
def the_context_is_cut(call):
    return call.forward(prompt=call.get("prompt")[4:])


@fault("likelihood.seam.shared", path=PATH)
def tokenised_apart(call):
    return call.forward(prompt=call.ask("/tokenize", prompt=call.get("prompt"))["tokens"])


@fault("likelihood.ids.as-given", path=PATH)
def ids_get_a_space(call):
    spaced = [c if isinstance(c, str) else [32, *c] for c in call.get("candidates")]
    return call.forward(candidates=spaced)


@fault("likelihood.shares.normalize", path=PATH)
def ignores_normalize(call):
    return call.forward("normalize")


@edit("likelihood.shares.total", path=PATH)
def counts_mass_twice(call, answer):
    mass = sum(math.exp(candidate["logprob"]) for candidate in answer.doc["candidates"])
    answer.doc["total_logprob"] = math.log(mass)


@fault("likelihood.chat.end-of-turn", path=PATH)
def never_ends_the_turn(call):
    return call.forward(end_of_turn=False)


@fault("likelihood.chat.template", path=PATH)
def drops_the_prefill(call):
    return (
        call.forward(messages=call.get("messages")[:1]) if call.get("messages") else call.forward()
    )


@edit("likelihood.values.greedy", path=PATH)
def nothing_is_greedy(call, answer):
    for candidate in answer.doc["candidates"]:
        candidate["is_greedy"] = False


@fault("likelihood.errors.refused", path=PATH)
def the_prompt_wins(call):
    return call.forward("messages")
