"""Faults of streams, stop strings, choices and counts."""

from support.faults import edit, fault
from support.faults.rows import drift, rewrite, set_text


@edit("*.stream.framing")
def stream_just_ends(call, answer):
    answer.done = False


@edit("*.stream.framing")
def no_finish_reason(call, answer):
    for choice in answer.choices if answer.streamed else []:
        choice["finish_reason"] = None


@edit("*.stream.same-as-whole")
def entries_accumulate(call, answer):
    sent = []
    if answer.streamed:
        rewrite(answer, lambda rows: sent.extend(rows) or list(sent))


@edit("*.stream.same-as-whole")
def streams_drift(call, answer):
    if answer.streamed:
        drift(answer)


@edit("completions.stream.same-as-whole")
def offsets_restart_in_each_chunk(call, answer):
    if answer.streamed:
        rewrite(
            answer, lambda rows: [r | {"offset": r["offset"] - rows[0]["offset"]} for r in rows]
        )


@edit("chat.stream.opening")
def first_chunk_has_entries(call, answer):
    if answer.streamed:
        del answer.docs[0]
        answer.choices[0]["delta"]["role"] = "assistant"


@edit("*.stream.choices")
def every_chunk_is_choice_zero(call, answer):
    for choice in answer.choices if answer.streamed else []:
        choice["index"] = 0


@fault("completions.echo.stream")
def streams_do_not_echo(call):
    return call.forward("echo") if call.get("stream") else call.forward()


@fault("*.prompt-logprobs.stream")
def streams_lose_prompt_logprobs(call):
    return call.forward("prompt_logprobs") if call.get("stream") else call.forward()


@edit("*.stop.text")
def stop_string_stays_in_the_text(call, answer):
    if call.get("stop") and answer.choices[-1]["finish_reason"] == "stop":
        set_text(answer.choices[-1], lambda text: text + call.get("stop")[0])


@edit("*.stop.stream")
def stream_leaks_the_start_of_a_stop(call, answer):
    if answer.streamed and call.get("stop") and answer.choices[-1]["finish_reason"] == "stop":
        set_text(answer.choices[-1], lambda text: text + call.get("stop")[0][0])


@fault("*.stop.entries")
def entries_run_past_the_stop(call):
    answer = call.forward()
    answer.choices[0]["logprobs"] = call.forward("stop").choices[0]["logprobs"]
    return answer


@edit("*.stop.entries")
def too_many_entries_are_trimmed(call, answer):
    if call.get("stop"):
        rewrite(answer, lambda rows: rows[:-3])


@edit("*.usage.counts")
def one_token_too_many(call, answer):
    answer.doc["usage"]["completion_tokens"] += 1
    answer.doc["usage"]["total_tokens"] += 1


@edit("*.usage.finish-reason")
def always_stop(call, answer):
    answer.choices[0]["finish_reason"] = "stop"


@edit("*.usage.finish-reason")
def finish_reason_of_its_own(call, answer):
    answer.choices[0]["finish_reason"] = "abort"


@edit("*.choices.n")
def prompt_is_counted_for_each_choice(call, answer):
    answer.doc["usage"]["prompt_tokens"] *= call.get("n", 1)


@edit("*.choices.n")
def choices_share_their_entries(call, answer):
    for choice in answer.choices:
        choice["logprobs"] = answer.choices[0]["logprobs"]


@fault("completions.choices.prompts")
def prompts_in_reverse(call):
    prompt = call.get("prompt")
    return call.forward(prompt=prompt[::-1] if isinstance(prompt, list) else prompt)


@edit("completions.choices.prompts-times-n")
def choices_are_interleaved(call, answer):
    n = call.get("n", 1)
    for choice in answer.choices:
        choice["index"] = choice["index"] % n * (len(answer.choices) // n) + choice["index"] // n


@edit("completions.usage.score-only")
def scoring_counts_a_token(call, answer):
    answer.doc["usage"]["completion_tokens"] = answer.doc["usage"]["completion_tokens"] or 1
