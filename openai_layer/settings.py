"""What the operator decides."""

from __future__ import annotations

from dataclasses import dataclass

import httpx


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options of the HTTP layer, shared by all the models that it serves."""

    max_logprobs: int = 100
    """The most alternatives that a request may ask for. -1 allows the whole vocabulary."""
    ignore_unknown_fields: bool = False
    """Log an unknown field and go on. A known field that cannot be served is still refused."""
    allow_image_hosts: tuple[str, ...] = ()
    """The hosts that images may be fetched from: `host` on any port, or `host:port`."""

    def __post_init__(self) -> None:
        if self.max_logprobs < -1:
            raise ValueError(f"max_logprobs must be -1 or more, not {self.max_logprobs}.")
        for entry in self.allow_image_hosts:
            _host_and_port(entry)

    def allows_image_host(self, url: httpx.URL) -> bool:
        port = url.port or (443 if url.scheme == "https" else 80)
        listed = set(map(_host_and_port, self.allow_image_hosts))
        return not listed.isdisjoint([(url.raw_host, None), (url.raw_host, port)])


def _host_and_port(entry: str) -> tuple[bytes, int | None]:
    try:
        url = httpx.URL(f"image://{entry.lower()}")  # a scheme with no default port keeps :80
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.raw_host or any(character in entry for character in "/@*?#, "):
        raise ValueError(f"An image host is written 'host' or 'host:port', not '{entry}'.")
    return url.raw_host, url.port
