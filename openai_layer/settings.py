"""What the operator decides."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options of the HTTP layer, shared by all the models that it serves."""

    max_logprobs: int = 100
    """The most alternatives that a request may ask for. -1 allows the whole vocabulary."""
    ignore_unknown_fields: bool = False
    """Log an unknown field and go on. A known field that cannot be served is still refused."""
    allow_image_hosts: tuple[str, ...] = ()
    """The hosts that images may be fetched from: `host` on the usual ports, or `host:port`."""

    def __post_init__(self) -> None:
        if self.max_logprobs < -1:
            raise ValueError(f"max_logprobs must be -1 or more, not {self.max_logprobs}.")
