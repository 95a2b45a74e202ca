"""Values that depend on the cache, the batch, or other requests."""

import time
from dataclasses import replace

from logprobe.openai_layer import create_app
from support.faults import edit, fault
from support.faults.rows import drift, each_value, prompt_text, rewrite
from support.relay import Answer
from support.toy import toy_backend


def _seen(call):
    """Whether this prompt, longer than a cache block, has come before."""
    text = prompt_text(call)
    seen = text in call.memory and len(text) > 128
    call.memory[text] = True
    return seen


@edit("*.cache.warm", "completions.cache.echo")
def cache_hits_drift(call, answer):
    if _seen(call):
        drift(answer)


@edit("completions.cache.echo", "completions.cache.after-generation")
def cached_tokens_have_no_entries(call, answer):
    if _seen(call):
        rewrite(answer, lambda rows: rows[:1] + rows[128:])


@edit("completions.cache.after-generation")
def cached_tokens_score_zero(call, answer):
    if _seen(call):
        each_value(answer, lambda _: 0.0)


@edit("completions.cache.batch")
def padding_is_attended_to(call, answer):
    if call.get("echo") and isinstance(call.get("prompt"), list):
        drift(answer)


@edit("*.usage.cached-tokens")
def everything_counts_as_cached(call, answer):
    usage = answer.doc["usage"]
    usage["prompt_tokens_details"]["cached_tokens"] = usage["prompt_tokens"]


@fault("*.load.isolation")
def a_batch_shares_its_largest_k(call):
    running = call.memory.setdefault("running", [])
    running.append(call)
    time.sleep(0.1 if call.get("max_tokens") == 4 else 0)
    widest = max(other.k or 0 for other in running)
    name = "top_logprobs" if call.chat else "logprobs"
    answer = call.forward(**{name: widest} if call.k else {})
    running.remove(call)
    return answer


@fault("completions.load.long-prompt")
def out_of_memory(call):
    if len(call.get("prompt")) > 400:
        return Answer(500, [{"error": {"message": "CUDA out of memory"}}])
    return call.forward()


@fault("completions.sampling.seed-in-batch")
def a_batch_shares_one_generator(call):
    batched = isinstance(call.get("prompt"), list) and call.get("seed")
    return call.forward(seed=call.get("seed") + 100) if batched else call.forward()


def repeatable_app():
    backend = toy_backend()
    backend.capabilities = replace(backend.capabilities, repeatable=True)
    return create_app({"toy": backend})


def _last_bits(answer):
    each_value(answer, lambda value: value - 1e-6)


@edit("*.values.repeatable", app=repeatable_app)
def sums_follow_the_batch(call, answer):
    if call.get("n"):
        _last_bits(answer)


@edit("completions.echo.repeatable", app=repeatable_app)
def prefill_and_decoding_round_differently(call, answer):
    if call.get("echo"):
        _last_bits(answer)
