"""The ways in which a rule, or a whole run, ends early."""

from __future__ import annotations


class CannotRunError(Exception):
    """The server cannot be judged: it is unreachable or wants a key, or an option is wrong."""


class Violation(Exception):
    """The server broke the rule."""

    def __init__(self, expected: str, got: str) -> None:
        super().__init__(f"expected {expected}, got {got}")
        self.expected = expected
        self.got = got


class Unsupported(Exception):
    """The server cleanly refused what the rule needs."""


class Inconclusive(Exception):
    """The rule could not set up its case, through no fault of the server."""


def expect(holds: object, expected: str, got: object) -> None:
    """Fails the rule unless `holds`. `got` is shown as Python would write it."""
    if not holds:
        raise Violation(expected, brief(got))


def expect_equal(got: object, wanted: object, what: str) -> None:
    if got != wanted:
        raise Violation(f"{what}: {brief(wanted)}", brief(got))


def brief(value: object, limit: int = 300) -> str:
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text)} characters)"


def printable(text: str) -> str:
    """One line with no control characters, which is safe on a terminal and in XML."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
