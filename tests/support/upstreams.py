"""Fakes of other servers, behind respx. Each computes real values and has its server's quirks.

A class's docstring names the version, and the files of its source, that it was checked against.
"""

import json
from contextlib import contextmanager

import httpx
import numpy as np
import orjson
import respx

from support import upstream_model as lm
from support.upstream_model import CONTEXT, END, PIECES, best

URL = "http://127.0.0.1:9"
"""respx answers for it, and no connection is made."""


def reply(body, status=200, **headers):
    # As these servers do, it writes what is not finite as null.
    data = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    return httpx.Response(status, content=data, headers=headers)


def events(chunks, *, prefix=b"data: ", gap=b"\n\n", last=b"data: [DONE]\n\n"):
    lines = [prefix + orjson.dumps(c, option=orjson.OPT_SERIALIZE_NUMPY) + gap for c in chunks]
    return httpx.Response(200, content=b"".join(lines) + last)


class Fake:
    """A method `get_v1_models` answers GET /v1/models. `seen` has each (path, body)."""

    options = {}  # noqa: RUF012

    def __init__(self, tokenizer, **flags):
        self.tokenizer, self.seen, self.headers = tokenizer, [], []
        vars(self).update(flags)

    def __call__(self, request):
        body = json.loads(request.content) if request.content else None
        self.seen.append((request.url.path, body))
        self.headers.append(request.headers)
        route = getattr(self, request.method.lower() + request.url.path.replace("/", "_"), None)
        if route is None:
            return reply({"detail": "Not Found"}, 404)
        answer = route() if body is None else route(body)
        return answer if isinstance(answer, httpx.Response) else reply(answer)

    @contextmanager
    def running(self):
        with respx.mock(assert_all_called=False) as router:
            router.route(port=9).mock(side_effect=self)
            router.route(host="127.0.0.1").pass_through()
            yield self


class Vllm(Fake):
    """0.32: entrypoints/openai/completion/{protocol,serving}.py, logprobs.py."""

    mode, max_logprobs, knows_named = "raw", 20, True

    def get_v1_models(self):
        card = {"id": "served", "owned_by": "vllm", "root": self.tokenizer, "parent": None}
        return {"object": "list", "data": [card | {"max_model_len": CONTEXT}]}

    def post_tokenize(self, body):
        return {"tokens": lm.encode(body["prompt"], body.get("add_special_tokens", True))}

    def post_v1_completions(self, body):
        ids, k, prompt_k = body["prompt"], body.get("logprobs"), body.get("prompt_logprobs")
        if max(k or 0, prompt_k or 0) > self.max_logprobs:
            return self.refusal(f"Requested logprobs greater than max allowed: {self.max_logprobs}")
        if len(ids) + body["max_tokens"] > CONTEXT:
            return self.refusal(f"This model's maximum context length is {CONTEXT} tokens.")
        if body["max_tokens"] < 1 or not 0 < body["top_p"] <= 1:
            return self.refusal("max_tokens must be at least 1, and top_p in (0, 1].")
        if prompt_k and body.get("stream"):
            return self.refusal("`prompt_logprobs` are not available when `stream=True`.")
        choices = [self.choice(body, ids, s) for s in lm.generate(ids, body["max_tokens"], body)]
        if body.get("stream"):
            return events({"choices": [choice]} for choice in choices)
        (choice,) = choices
        if prompt_k is not None:
            rows = (self.prompt_row(ids[:i], ids[i], prompt_k) for i in range(1, len(ids)))
            choice["prompt_logprobs"] = [None, *rows]
        return {"choices": [choice]}

    def choice(self, body, ids, step):
        choice = {"text": "", "token_ids": [step.token], "finish_reason": step.finish}
        if body.get("logprobs") is None:
            return choice | {"logprobs": None}
        row = step.raw + 12 if self.mode == "logits" else getattr(step, self.mode)
        named = body.get("logprob_token_ids") if self.knows_named else None
        shown = [step.token, *(named or [i for i, _ in best(row, body["logprobs"])])]
        cells = {f"token_id:{i}": max(row[i], -9999.0) for i in shown}
        return choice | {"logprobs": {"top_logprobs": [cells]}}

    def prompt_row(self, prefix, token, k):
        row = lm.true_row(prefix)
        shown = [token, *(i for i, _ in best(row, k))]
        return {str(i): {"logprob": row[i], "rank": (row >= row[i]).sum()} for i in shown}

    def refusal(self, message):
        return reply({"error": {"message": message, "param": None, "code": 400}}, 400)


class Sglang(Fake):
    """1.0.1: srt/managers/tokenizer_manager.py, layers/sampler.py, sampling/sampling_params.py."""

    incremental = deterministic = original_logprob = False

    def get_v1_models(self):
        return {"data": [{"id": "served", "owned_by": "sglang", "max_model_len": CONTEXT}]}

    def get_model_info(self):
        return {"model_path": "served", "tokenizer_path": self.tokenizer}

    def get_server_info(self):
        return {"incremental_streaming_output": self.incremental}

    def post_tokenize(self, body):
        return {"tokens": lm.encode(body["prompt"], body.get("add_special_tokens", True))}

    def post_generate(self, body):
        ids, p = body["input_ids"], dict(body["sampling_params"])
        if len(ids) > CONTEXT - 6 or len(ids) + p["max_new_tokens"] > CONTEXT:
            message = f"Input length exceeds the maximum. The context length is {CONTEXT} tokens."
            return reply({"error": {"message": message}}, 400)
        if p.get("top_k") == 0 or not 0 < p.get("top_p", 1) <= 1:
            return reply({"error": {"message": "top_k must be -1 or at least 1."}}, 400)
        p["seed"] = p.get("sampling_seed") if self.deterministic else None
        p["min_tokens"] = p.get("min_new_tokens")
        meta = {"prompt_tokens": len(ids), "cached_tokens": 0, "completion_tokens": 0}
        if (start := body.get("logprob_start_len", -1)) >= 0:
            rows = [(ids[i], lm.true_row(ids[:i])) for i in range(start + 1, len(ids))]
            for key, cells in self.lists("input", rows, body).items():
                meta[key] = [[None, ids[start], None] if "token_logp" in key else None, *cells]
        if not p["max_new_tokens"]:
            return {"output_ids": [], "meta_info": meta | {"finish_reason": {"type": "length"}}}
        chunks, rows = [], []
        for count, step in enumerate(lm.generate(ids, p["max_new_tokens"], p), 1):
            row = step.edited if self.original_logprob else step.scaled
            rows = [*([] if self.incremental else rows), (step.token, row)]
            ending = {"finish_reason": step.finish and {"type": step.finish}}
            now = meta | self.lists("output", rows, body) | ending | {"completion_tokens": count}
            chunks.append({"output_ids": [token for token, _ in rows], "meta_info": now})
        return events(chunks) if body.get("stream") else chunks[-1]

    def lists(self, side, rows, body):
        if not body.get("return_logprob"):
            return {}
        lists = {f"{side}_token_logprobs": [[row[token], token, None] for token, row in rows]}
        if k := body.get("top_logprobs_num"):
            lists[f"{side}_top_logprobs"] = [[[v, i, None] for i, v in best(r, k)] for _, r in rows]
        if named := body.get("token_ids_logprob"):
            lists[f"{side}_token_ids_logprobs"] = [
                [[r[i], i, None] for i in named] for _, r in rows
            ]
        return lists


class Lmdeploy(Fake):
    """0.18.0: serve/openai/endpoints/{generate,auxiliary}.py, serve/core/async_engine.py."""

    options = {"max_model_len": CONTEXT}  # noqa: RUF012
    logprobs_mode, pytorch = "raw_logprobs", True

    def get_v1_models(self):
        return {"data": [{"id": self.tokenizer, "owned_by": "lmdeploy", "root": self.tokenizer}]}

    def post_v1_encode(self, body):
        return {"input_ids": lm.encode(body["input"], body.get("add_bos", True))}

    def post_generate(self, body):
        ids, start = body["input_ids"], body.get("logprob_start_len", -1)
        if body.get("return_logprob") and self.logprobs_mode is None:
            return self.refusal("return_logprob(True) requested but not enabled logprobs_mode.")
        if len(ids) >= CONTEXT:
            return self.refusal(f"Input must be smaller than the model context length ({CONTEXT}).")
        if (start >= 0) != (body["max_tokens"] == 0) or (start >= 0 and not self.pytorch):
            return self.refusal("logprob_start_len requires max_tokens=0 and the PyTorch engine.")
        if start >= 0:
            rows = [(ids[i], lm.true_row(ids[:i])) for i in range(start + 1, len(ids))]
            return self.chunk("input", rows, body, "length") | {"output_ids": []}
        known = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "ignore_eos")
        steps = list(lm.generate(ids, body["max_tokens"], {key: body.get(key) for key in known}))
        rows, finish = [(step.token, step.raw) for step in steps], steps[-1].finish
        # The end token is left out, or comes by itself in the last chunk.
        end = [rows.pop()] if finish == "stop" else []
        chunks = [self.chunk("output", [row], body, None) for row in rows]
        end = end if body.get("include_stop_str_in_output") else []
        return events([*chunks, self.chunk("output", end, body, finish)])

    def chunk(self, side, rows, body, finish):
        meta, k = {"finish_reason": finish and {"type": finish}}, body.get("top_logprobs_num")
        wanted = rows and body.get("return_logprob")
        meta[f"{side}_token_logprobs"] = [[row[t], t] for t, row in rows] if wanted else None
        tops = [[[v, i] for i, v in best(row, k)] for _, row in rows] if wanted and k else None
        return {
            "output_ids": [t for t, _ in rows],
            "meta_info": meta | {f"{side}_top_logprobs": tops},
        }

    def refusal(self, message):
        return reply({"object": "error", "message": message, "code": 400, "param": None}, 400)


class Tgi(Fake):
    """db931fcf: router/src/{lib,server,validation}.rs, text_generation_server/utils/tokens.py."""

    prefill_logprobs = True

    def get_v1_models(self):
        return {"data": [{"id": self.tokenizer, "owned_by": self.tokenizer}]}

    def get_info(self):
        limits = {"max_input_tokens": CONTEXT - 1, "max_total_tokens": CONTEXT}
        return {"model_id": self.tokenizer, "max_concurrent_requests": 128, **limits}

    def post_tokenize(self, body):
        return [{"id": token} for token in lm.encode(body["inputs"])]

    def post_generate(self, body):
        if problem := self.problem(body):
            return reply(problem, 422)
        ids, prefill = lm.encode(body["inputs"]), []
        if body["parameters"].get("decoder_input_details") and self.prefill_logprobs:
            values = [np.nan, *(lm.true_row(ids[:i])[ids[i]] for i in range(1, len(ids)))]
            prefill = list(map(self.token, ids, values))
        return {"generated_text": "", "details": {"prefill": prefill}}

    def post_generate_stream(self, body):
        if problem := self.problem(body):
            return events([problem], last=b"")  # with status 200
        ids, p = lm.encode(body["inputs"]), body["parameters"]
        samples = p.get("do_sample") or any(p.get(k) for k in ("temperature", "top_k", "top_p"))
        chunks = []
        for step in lm.generate(
            ids, p["max_new_tokens"], p | ({} if samples else {"temperature": 0})
        ):
            reason = {"stop": "eos_token"}.get(step.finish, step.finish)
            chunk = {"token": self.token(step.token, step.processed[step.token])}
            chunk["details"] = reason and {"finish_reason": reason, "input_length": len(ids)}
            top = best(step.processed, p.get("top_n_tokens") or 0)
            if top := [self.token(i, v) for i, v in top if np.isfinite(v)]:
                chunk["top_tokens"] = top
            chunks.append(chunk)
        return events(chunks, prefix=b"data:", last=b"")

    def token(self, token, value):
        return {"id": token, "text": lm.decode([token]), "logprob": value}

    def problem(self, body):
        p = {key: value for key, value in body["parameters"].items() if value is not None}
        faults = {
            "`inputs` cannot be empty": not body["inputs"],
            "`temperature` must be strictly positive": p.get("temperature", 1) <= 0,
            "`top_p` must be > 0.0 and < 1.0": not 0 < p.get("top_p", 0.5) < 1,
            "`top_k` must be strictly positive": p.get("top_k", 1) <= 0,
            "`max_new_tokens` must be strictly positive": p["max_new_tokens"] == 0,
            "`top_n_tokens` must be >= 0 and <= 5": p.get("top_n_tokens", 0) > 5,
            "`seed` is a u64": p.get("seed", 0) < 0,
        }
        said = next((message for message, holds in faults.items() if holds), None)
        return said and {"error": f"Input validation error: {said}", "error_type": "validation"}


def characters(steps, stops):
    """Groups of steps that end on a whole character, with their text, up to a stop string."""
    groups, held, text = [], [], ""
    for step in steps:
        held.append(step)
        ids = [each.token for each in held]
        if not lm.open_character(ids) or step.finish:
            new = lm.decode(ids)
            groups.append((held, new, step.finish))
            held, text = [], text + new
            if found := [text.index(stop) for stop in stops or () if stop in text]:
                return [([s for each, _, _ in groups for s in each], text[: min(found)], "stop")]
    return groups


class Ollama(Fake):
    """0.24.0 as it ran, and fb3076099: server/{routes,logprob}.go, llm/llama_server.go.

    The first spells each byte of a split character U+FFFD. The second, `merges`, gives such a
    character one entry, with the value of its last token.
    """

    merges = False

    def get_v1_models(self):
        return {"data": [{"id": "served:latest", "owned_by": "library"}]}

    def get_api_tags(self):
        return {"models": [{"name": "served:latest"}]}

    def get_api_ps(self):
        return {"models": [{"name": "served:latest", "context_length": CONTEXT}]}

    def post_api_show(self, body):
        vocabulary = {"tokenizer.ggml.tokens": lm.CONTROLS, "tokenizer.ggml.token_type": [3] * 3}
        return {"capabilities": ["completion"], "model_info": vocabulary}

    def post_api_generate(self, body):
        chat = [{"role": "user", "content": body["prompt"]}]
        ids = lm.encode(body["prompt"]) if body.get("raw") else lm.encode_chat(chat)
        return self.answer(ids, body, lambda text: {"response": text})

    def post_api_chat(self, body):
        ids = lm.encode_chat(body["messages"])
        return self.answer(ids, body, lambda text: {"message": {"content": text}})

    def answer(self, ids, body, holding):
        if not 0 <= (k := body.get("top_logprobs", 0)) <= 20:
            return reply({"error": "top_logprobs must be between 0 and 20"}, 400)
        if len(ids) >= CONTEXT and body.get("truncate") is False:
            return reply({"error": "the input length exceeds the context length"}, 400)
        ids, p = (
            ids[1 - CONTEXT :],
            {"temperature": 0.8, "top_k": 40, "top_p": 0.9} | body["options"],
        )
        p["repetition_penalty"] = p.get("repeat_penalty", 1.1)
        p["seed"] = None if p.get("seed", -1) == -1 else p["seed"]
        limit = min(CONTEXT - len(ids), p["num_predict"] if p["num_predict"] > 0 else CONTEXT)
        chunks, count = [], 0
        for steps, text, finish in characters(lm.generate(ids, limit, p), p.get("stop")):
            count += len(steps)
            cells = [self.cell(step, k) for step in steps if step.token != END]
            if self.merges and cells:
                cells = [cells[-1] | {"token": text}]
            if text := text.rstrip("\ufffd"):
                scores = {"logprobs": cells} if body.get("logprobs") else {}
                chunks.append(holding(text) | {"done": False} | scores)
            counts = {"done_reason": finish, "prompt_eval_count": len(ids), "eval_count": count}
        chunks.append(holding("") | {"done": True} | counts)
        return events(chunks, prefix=b"", gap=b"\n", last=b"")

    def cell(self, step, k):
        def spelled(token, value):
            escaped = PIECES[token].decode(errors="surrogateescape")
            text = "".join("\ufffd" if "\udc80" <= c <= "\udcff" else c for c in escaped)
            return {"token": text, "logprob": value, "bytes": list(text.encode())}

        top = {"top_logprobs": [spelled(*pair) for pair in best(step.raw, k)]} if k else {}
        return spelled(step.token, step.raw[step.token]) | top


class OpenAi(Fake):
    """The OpenAPI file of openai/openai-openapi, and replies recorded by aliok/FauxpenAI-spec.

    The flags give it the faults of other hosts.
    """

    stage, echo, sampled_first, ignores_bias, new_model = "raw", False, False, False, False

    def get_v1_models(self):
        return {"object": "list", "data": [{"id": "served", "owned_by": "system"}]}

    def post_v1_chat_completions(self, body):
        if self.new_model and "max_tokens" in body:
            return self.refusal("Use 'max_completion_tokens' instead.", "max_tokens")
        k = body.get("top_logprobs", 0) if body.get("logprobs") else None
        limit = body.get("max_completion_tokens", body.get("max_tokens"))

        def choice(steps, text):
            entries = [self.entry(step, k) for step in steps] if k is not None else None
            logprobs = entries and {"content": entries, "refusal": None}
            return {"delta": {"content": text}, "logprobs": logprobs or None}

        return self.answer(lm.encode_chat(body["messages"]), limit, (k or 0) > 20, body, choice)

    def post_v1_completions(self, body):
        if self.new_model:
            return self.refusal("This is a chat model.", "model", 404)
        ids, k = lm.encode(body["prompt"]), body.get("logprobs")
        if body.get("echo"):
            if not self.echo or k > 5:
                return self.refusal("Setting 'echo' and 'logprobs' is not supported.", None)
            rows = [(ids[i], lm.true_row(ids[:i])) for i in range(1, len(ids))]
            arrays = self.arrays(rows, k)
            first = {"tokens": "<s>", "token_logprobs": None, "top_logprobs": None}
            return {"choices": [{"logprobs": {n: [first[n], *arrays[n]] for n in arrays}}]}

        def choice(steps, text):
            rows = [(step.token, getattr(step, self.stage)) for step in steps]
            return {"text": text, "logprobs": None if k is None else self.arrays(rows, k)}

        return self.answer(ids, body.get("max_tokens", 16), (k or 0) > 5, body, choice)

    def answer(self, ids, limit, too_many, body, choice):
        if too_many or len(body.get("stop", ())) > 4:
            return self.refusal("Too many.", "top_logprobs" if too_many else "stop")
        if any(int(token) >= lm.SIZE for token in body.get("logit_bias", ())):
            return self.refusal("Invalid key in 'logit_bias'.", "logit_bias")
        if len(ids) + (limit or 1) > CONTEXT:
            return self.refusal(f"This model's maximum context length is {CONTEXT}.", "messages")
        p = body | {"logit_bias": None} if self.ignores_bias else body
        chunks, count = [], 0
        steps = lm.generate(ids, limit or CONTEXT - len(ids), p)
        for group, text, finish in characters(steps, body.get("stop")):
            count += len(group)  # the end token is counted, and not listed
            listed = [step for step in group if step.token != END]
            chunks.append({"choices": [choice(listed, text) | {"finish_reason": None}]})
            last = {"choices": [choice([], "") | {"finish_reason": finish}]}
        usage = {"choices": [], "usage": {"prompt_tokens": len(ids), "completion_tokens": count}}
        return events([*chunks, last, *[usage] * body["stream_options"]["include_usage"]])

    def entry(self, step, k):
        def cell(token, value):
            value = max(value, -9999)
            return {"token": spell(token), "logprob": value, "bytes": list(PIECES[token])}

        row = getattr(step, self.stage)
        top = best(row, k)
        if self.sampled_first:
            top = list(dict([(step.token, row[step.token]), *top]).items())[:k]
        measured = step.token in dict(best(row, 20)) or self.sampled_first
        own = cell(step.token, row[step.token] if measured else -9999)
        return own | {"top_logprobs": [cell(*pair) for pair in top]}

    def arrays(self, rows, k):
        tops = [dict([*best(row, k), (token, row[token])]) for token, row in rows]
        return {
            "tokens": [spell(token) for token, _ in rows],
            "token_logprobs": [row[token] for token, row in rows],
            "top_logprobs": [{spell(i): max(v, -9999) for i, v in top.items()} for top in tops],
        }

    def refusal(self, message, param, status=400):
        error = {"message": message, "type": "invalid_request_error", "param": param, "code": None}
        return reply({"error": error}, status)


def spell(token):
    try:
        return PIECES[token].decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(chr(b) if 32 <= b < 127 else f"\\x{b:02x}" for b in PIECES[token])
