"""A fake of vLLM."""

import httpx

from support import upstream_model as lm
from support.upstream_model import CONTEXT, best
from support.upstreams.fake import Fake, events, reply


class Vllm(Fake):
    """0.32: entrypoints/openai/completion/{protocol,serving}.py, logprobs.py.

    `template` is its --chat-template (entrypoints/serve/tokenize/protocol.py), and `caches` its
    --enable-prefix-caching (v1/metrics/loggers.py).
    """

    mode, max_logprobs, knows_named, template = "raw", 20, True, staticmethod(lm.encode_chat)
    caches = True

    def get_metrics(self):
        labels = f'block_size="16",enable_prefix_caching="{self.caches}",mamba_block_size="64"'
        return httpx.Response(200, text=f"vllm:cache_config_info{{{labels}}} 1.0\n")

    def get_v1_models(self):
        card = {"id": "served", "owned_by": "vllm", "root": self.tokenizer, "parent": None}
        return {"object": "list", "data": [card | {"max_model_len": CONTEXT}]}

    def post_tokenize(self, body):
        if "messages" in body:
            return {"tokens": self.template(body["messages"])}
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
        salt = body.get("cache_salt") or ""  # entrypoints/generate/base/protocol.py
        if len(salt) > 128 or set(salt) & set("@/\\\0"):
            return self.refusal("Parameter 'cache_salt' must be at most 128 characters.")
        if len(body.get("logit_bias") or ()) > 1024:  # v1/worker/gpu/sample/logit_bias.py
            return reply({"error": {"message": "EngineCore encountered an issue."}}, 500)
        if body.get("seed") == -1:  # sampling_params.py
            body = body | {"seed": None}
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
