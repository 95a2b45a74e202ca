"""The traps of choosing among labels."""

import math
import re
from itertools import pairwise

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


@edit("likelihood.values.alternatives", path=PATH)
def alternatives_of_the_next_token(call, answer):
    for candidate in answer.doc["candidates"]:
        for token, later in pairwise(candidate["tokens"]):
            token["top_logprobs"] = later["top_logprobs"]


@edit("likelihood.usage.counts", path=PATH)
def candidates_count_as_written(call, answer):
    answer.doc["usage"]["completion_tokens"] = len(answer.doc["candidates"][0]["tokens"])


@fault("likelihood.prompt.end", path=PATH)
def the_tokenizer_drops_line_breaks(call):
    return call.forward("end") if call.get("end") == "\n" else call.forward()


@fault("likelihood.candidates.distinct", path=PATH)
def unknown_characters_are_one_token(call):
    return call.forward(candidates=[re.sub("[好坏]", "?", c) for c in call.get("candidates")])
