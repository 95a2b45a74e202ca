"""Edits that work alike on chat's entries and on a completion's arrays."""

ARRAYS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def rewrite(answer, change):
    """Replaces each list of rows with `change(rows)`. A row is shaped like a chat entry."""
    for logprobs in answer.logprobs:
        if "content" in logprobs:
            logprobs["content"] = change(logprobs["content"])
            continue
        rows = change(list(map(_row, *(logprobs[name] for name in ARRAYS))))
        logprobs["tokens"] = [row["token"] for row in rows]
        logprobs["token_logprobs"] = [row["logprob"] for row in rows]
        logprobs["text_offset"] = [row["offset"] for row in rows]
        logprobs["top_logprobs"] = [
            {other["token"]: other["logprob"] for other in row["top_logprobs"]} or None
            for row in rows
        ]


def each_row(answer, change):
    """Calls `change(row)` for every row that has a value."""

    def change_all(rows):
        for row in rows:
            if row["logprob"] is not None:
                change(row)
        return rows

    rewrite(answer, change_all)


def each_item(answer, change):
    """Calls `change(item)` for every token and every alternative."""
    each_row(answer, lambda row: [change(item) for item in (row, *row["top_logprobs"])])


def each_value(answer, change):
    """Maps every value alike, so that the reply still agrees with itself."""
    each_item(answer, lambda item: item.update(logprob=change(item["logprob"])))


def drift(answer):
    each_value(answer, lambda value: value - 0.01)


def prompt_maps(answer):
    holders = [*answer.docs, *answer.choices]
    return [row for holder in holders for row in holder.get("prompt_logprobs") or [] if row]


def set_text(choice, change):
    holder = choice.get("message", choice.get("delta", choice))
    field = "text" if holder is choice else "content"
    holder[field] = change(holder.get(field) or "")


def prompt_text(call):
    return str(call.get("prompt") or call.get("messages"))


def _row(token, logprob, top, offset):
    others = [{"token": other, "logprob": value} for other, value in (top or {}).items()]
    return {"token": token, "logprob": logprob, "top_logprobs": others, "offset": offset}
