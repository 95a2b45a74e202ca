"""Tokens that are lost or misspelled, and offsets that miss."""

from itertools import accumulate

from support.faults import edit, fault, wordy_app
from support.faults.rows import each_item, each_row, prompt_maps, rewrite, set_text
from support.toy import END


def _fragment(item):
    return item["token"].startswith("bytes:")


def _offsets(answer, change):
    for choice in answer.choices:
        if arrays := choice["logprobs"]:
            arrays["text_offset"] = [change(n, choice["text"]) for n in arrays["text_offset"]]


@edit("*.tokens.spell-text")
def a_token_is_lost(call, answer):
    rewrite(answer, lambda rows: rows[:2] + rows[3:])


@edit("chat.tokens.bytes", "completions.tokens.spell-text")
def vocabulary_spelling(call, answer):
    each_item(answer, lambda item: item.update(token="Ġ" + item["token"].removeprefix(" ")))


@edit("*.tokens.fragments")
def fragments_are_dropped(call, answer):
    rewrite(answer, lambda rows: [row for row in rows if not _fragment(row)])


@edit("*.stream.fragments")
def fragments_are_dropped_from_streams(call, answer):
    if answer.streamed:
        fragments_are_dropped(call, answer)


@edit("chat.tokens.fragment-bytes")
def bytes_of_the_replacement_character(call, answer):
    each_item(answer, lambda item: _fragment(item) and item.update(bytes=list("\ufffd".encode())))


@edit("*.tokens.fragment-spelling", "completions.echo.lossless")
def fragments_are_empty(call, answer):
    each_item(answer, lambda item: _fragment(item) and item.update(token=""))


@edit("completions.tokens.end-token", "chat.token-ids.end-token")
def end_token_has_no_entry(call, answer):
    rewrite(answer, lambda rows: [row for row in rows if row["token"] != "<|end|>"])


@edit("chat.tokens.end-token")
def end_token_in_the_text(call, answer):
    if str(END) in call.get("logit_bias", {}):
        answer.choices[0]["message"]["content"] = "<|end|>"


@edit("completions.offsets.generated")
def offsets_are_minus_one(call, answer):
    _offsets(answer, lambda *_: -1)


@edit("completions.offsets.generated")
def offsets_point_at_ends(call, answer):
    rewrite(answer, lambda rows: [rows[0], *(r | {"offset": r["offset"] + 1} for r in rows[1:])])


@edit("completions.offsets.echo")
def echo_offsets_start_after_the_prompt(call, answer):
    if call.get("echo"):
        _offsets(answer, lambda offset, _: offset + len(call.get("prompt")))


@edit("completions.offsets.code-points")
def offsets_in_utf16_units(call, answer):
    if call.get("echo") and not answer.streamed:
        _offsets(answer, lambda offset, text: len(text[:offset].encode("utf-16-le")) // 2)


@edit("completions.offsets.code-points")
def offsets_in_bytes(call, answer):
    if call.get("echo") and not answer.streamed:
        _offsets(answer, lambda offset, text: len(text[:offset].encode()))


@edit("completions.offsets.fragments")
def fragments_point_past_their_character(call, answer):
    each_row(answer, lambda row: _fragment(row) and row.update(offset=row["offset"] + 1))


@edit("completions.token-ids.spelling-alone")
def offsets_sum_the_spellings(call, answer):
    for arrays in answer.logprobs:
        lengths = map(len, arrays["tokens"][:-1])
        arrays["text_offset"] = list(accumulate(lengths, initial=arrays["text_offset"][0]))


@edit("chat.token-ids.spelling-alone")
def bytes_of_the_spelling(call, answer):
    each_item(answer, lambda item: item.update(bytes=list(item["token"].encode())))


@fault("chat.prompt.control-tokens")
def typed_control_tokens_are_obeyed(call):
    return call.forward(allow_special_tokens=True)


@edit("completions.offsets.dropped-characters")
def offsets_skip_control_characters(call, answer):
    _offsets(answer, lambda offset, text: offset - text[:offset].count("\x04"))


@edit("*.stream.split-character")
def each_token_is_decoded_alone(call, answer):
    for choice in answer.choices if answer.streamed else []:
        set_text(choice, lambda text: text.replace("\u07f7", "\ufffd\ufffd"))


def _unspace(item):
    item["token"] = item["token"].removeprefix(" ") or " "
    if "bytes" in item:
        item["bytes"] = list(item["token"].encode())


@edit("*.top-logprobs.own-spelling", app=wordy_app)
def alternatives_are_decoded_alone(call, answer):
    """As SentencePiece does it: "Ge" for " Ge", in `token` and `bytes` alike."""
    each_row(answer, lambda row: list(map(_unspace, row["top_logprobs"])))


@edit("*.top-logprobs.runner-up", app=wordy_app)
def other_alternatives_are_decoded_alone(call, answer):
    def change(row):
        for other in row["top_logprobs"]:
            if other["token"] != row["token"]:
                _unspace(other)

    each_row(answer, change)


@edit("*.tokens.leading-space")
def the_text_is_joined_from_tokens_decoded_alone(call, answer):
    each_item(answer, lambda item: item["token"] == " the" and _unspace(item))
    for choice in answer.choices:
        set_text(choice, lambda text: text.replace(" the", "the"))


@edit("*.prompt-logprobs.alternatives")
def prompt_tokens_are_decoded_alone(call, answer):
    for item in (item for row in prompt_maps(answer) for item in row.values()):
        item["decoded_token"] = item["decoded_token"].strip() or "_"
