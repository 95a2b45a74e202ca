"""A transformers tokenizer as a `Tokenizer`. Needs no torch."""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from logprobe.adapters.huggingface.pieces import read_pieces
from logprobe.contract import LoadError, RequestError, Tokenizer
from logprobe.contract.errors import first_sentence
from logprobe.contract.special_tokens import added_around, check_spelled_out

_PROBE = "Is this shown"


def load_tokenizer(
    name: str, *, vocab_size: int | None = None, end_ids: frozenset[int] = frozenset()
) -> HFTokenizer:
    """Loads by hub id or folder. Raises `LoadError`."""
    try:
        source = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise LoadError(
            f"Cannot load the tokenizer of '{name}': {first_sentence(error)}"
        ) from error
    return HFTokenizer(source, vocab_size=vocab_size, end_ids=end_ids)


class HFTokenizer(Tokenizer):
    """`vocab_size` is the model's, which may differ from the tokenizer's own."""

    def __init__(
        self, source: Any, *, vocab_size: int | None = None, end_ids: frozenset[int] = frozenset()
    ) -> None:
        if not hasattr(source, "backend_tokenizer"):
            raise LoadError(f"{type(source).__name__} has no tokenizer.json to read bytes from.")
        self._source = source
        # A copy, because transformers changes its own one's settings on each call.
        self._core = tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str())
        self._core.no_truncation()
        self._core.no_padding()
        sample = self.encode("a b")
        if not sample:
            # transformers builds an empty vocabulary where a folder lacks the tokenizer's files.
            raise LoadError(f"'{source.name_or_path}' has no tokenizer, or an empty one.")
        size = vocab_size or max(self._core.get_vocab().values()) + 1
        self.pieces = read_pieces(self._core, size)
        added = self._core.get_added_tokens_decoder()
        self._added_controls = {i: token for i, token in added.items() if token.special}
        self.controls = {token.content: i for i, token in self._added_controls.items()}
        ends = {*end_ids, source.eos_token_id}
        self.end_ids = frozenset(end for end in ends if end is not None and 0 <= end < size)
        if not (around := added_around(sample, source("a b")["input_ids"])):
            raise LoadError(f"{type(source).__name__} encodes otherwise than its tokenizer.json.")
        self.prefix_ids, self.suffix_ids = around
        self.special_tokens = {
            role: spelling
            for role, spelling in source.special_tokens_map.items()
            if isinstance(spelling, str)
        }
        template = source.chat_template
        self.chat_template = template.get("default") if isinstance(template, dict) else template

    def encode(self, text: str) -> list[int]:
        return _encode(self._core, text)

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        core, aliases, originals = self._with_aliases
        ids = _encode(core, "".join(aliases[p] if isinstance(p, int) else p for p in parts))
        ids = [originals.get(token, token) for token in ids]
        check_spelled_out(self, parts, ids)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._core.decode(list(ids), skip_special_tokens=False))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
    ) -> str:
        apply = self._source.apply_chat_template
        reserved = {"messages", *inspect.signature(apply).parameters} - {"documents", "tools"}
        if taken := sorted(reserved.intersection(variables)):
            raise RequestError(
                f"'{taken[0]}' cannot be set as a template variable.", param="chat_template_kwargs"
            )
        try:
            return str(
                apply(
                    [_in_parts(m) if m["role"] in self._roles_in_parts else m for m in messages],
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    **variables,
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"The model's chat template refused the messages: {first_sentence(error)}",
                param="prompt",
            ) from error

    @cached_property
    def _roles_in_parts(self) -> frozenset[str]:
        """Some vision models' templates read only lists of parts, and drop a string unseen."""

        def shows(role: str, message: Mapping[str, Any]) -> bool:
            user = {"role": "user", "content": "Hi"}
            chat = {"system": [message, user], "assistant": [user, message]}.get(role, [message])
            try:
                return _PROBE in self._source.apply_chat_template(chat, tokenize=False)
            except Exception:
                return False

        probes = ({"role": role, "content": _PROBE} for role in ("system", "user", "assistant"))
        return frozenset(
            m["role"] for m in probes if not shows(m["role"], m) and shows(m["role"], _in_parts(m))
        )

    @cached_property
    def _with_aliases(self) -> tuple[Any, dict[int, str], dict[int, int]]:
        """A copy that reads control tokens as text, and has an unguessable alias for each.

        Encoding the strings between control tokens one by one would be wrong: whether a space is
        added before a string, or stripped beside a token, depends on the whole text.
        """
        core: Any = tokenizers.Tokenizer.from_str(self._core.to_str())
        core.encode_special_tokens = True
        secret = secrets.token_hex(12)
        aliases = {i: f"<{secret}{i}>" for i in self._added_controls}
        core.add_tokens(
            [
                tokenizers.AddedToken(
                    aliases[i],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for i, token in self._added_controls.items()
            ]
        )
        return core, aliases, {core.token_to_id(alias): i for i, alias in aliases.items()}


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _encode(core: Any, text: str) -> list[int]:
    # The batch call releases the GIL, and this one skips the offsets.
    return list(core.encode_batch_fast([text], add_special_tokens=False)[0].ids)
