"""Records a reference with plain transformers: one forward a prompt, no cache and no batch."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from logprobe.conformance.references.file import Case, Reference
from logprobe.conformance.signals import CannotRunError

_TEXTS = (
    "The river had been rising for three days when the ferry stopped running, and",
    "def mean(values):\n    return sum(values) /",
    "Zoë paid 12,50 € for 寿司 🍣 and  said:",
)
_CHATS = (
    [{"role": "user", "content": "Name a colour, and say why you chose it."}],
    [
        {"role": "user", "content": "What is 17 + 25?"},
        {"role": "assistant", "content": "It is 42."},
        {"role": "user", "content": "Now tell me something about café culture."},
    ],
)
_ALTERNATIVES = 5


def record(name: str) -> Reference:
    """Scores the fixed prompts with the model of that hub id or folder, in float32 on the CPU."""
    try:
        import torch
        import transformers
    except ImportError:
        raise CannotRunError(
            "Recording a reference needs torch and transformers: pip install 'logprobe[torch]'"
        ) from None
    if (Path(name) / "adapter_config.json").exists():
        # transformers applies it only if peft happens to be installed.
        raise CannotRunError(f"{name} holds an adapter. Merge it into the weights first.")
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
    except Exception as error:  # transformers has no one class for a model that does not load
        raise CannotRunError(f"Cannot load {name}: {error}") from None

    with suppress(AttributeError):  # a setting for training, which only BPE has
        tokenizer.backend_tokenizer.model.dropout = None

    def case(prompt: str | list[dict[str, str]]) -> Case:
        if isinstance(prompt, str):
            encoded = tokenizer(prompt, return_special_tokens_mask=True)
            ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
            ids = ids[: len(ids) - added[::-1].index(0)]  # nothing is continued after an EOS
        else:
            text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        with torch.inference_mode():
            logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        rows = logits.double().log_softmax(-1)
        if rows.isnan().any():
            raise CannotRunError(f"{name} gives NaN logits.")
        return Case(
            prompt=prompt,
            ids=ids,
            logprobs=rows[range(len(ids) - 1), ids[1:]].tolist(),
            next_logprobs=rows[-1].topk(_ALTERNATIVES).values.tolist(),
        )

    model.eval()
    return Reference(
        format="logprobe-reference",
        version=1,
        model=name,
        recorded_with=f"transformers {transformers.__version__}, torch {torch.__version__}",
        cases=[*map(case, _TEXTS), *map(case, _CHATS if tokenizer.chat_template else ())],
    )
