"""Works the page in a browser, and reads what it shows."""

import math

import numpy as np
import pytest
from playwright.sync_api import expect

from support.toy import toy_logprobs


def score(page, text=None, labels=""):
    if text is not None:
        page.locator("form textarea:visible").first.fill(text)
    if labels is not None:
        page.fill("#labels", labels)
    page.keyboard.press("Control+Enter")
    expect(page.locator("[aria-busy]")).to_have_count(0, timeout=120_000)


def table(page, selector):
    """The rows as (name, logprob)."""
    cells = page.locator(f"{selector} tr").evaluate_all(
        "rows => rows.map(row => [row.firstChild.textContent, row.lastChild.textContent])"
    )
    return [(name, float(value.replace("−", "-"))) for name, value in cells]


def surprises(page):
    script = "all => all.map(token => token.style.getPropertyValue('--surprise'))"
    return [float(value) for value in page.locator(".token").evaluate_all(script) if value]


def expected_surprises(ids):
    logprobs = toy_logprobs(ids)[np.arange(len(ids) - 1), ids[1:]]
    return pytest.approx(np.minimum(1, -logprobs / math.log(2) / 16), abs=1e-4)


def drop(page, data):
    transfer = page.evaluate_handle(
        """bytes => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
          return transfer;
        }""",
        list(data),
    )
    page.dispatch_event("#form", "drop", {"dataTransfer": transfer})


def totals(page):
    """For each row's name, the number of tokens and their logprob."""
    rows = page.locator("#totals tr").evaluate_all(
        "rows => rows.map(row => [...row.children].map(cell => cell.textContent))"
    )
    return {name: (int(count), float(value.replace("−", "-"))) for name, count, value, _ in rows}


def write_chat(page, *messages):
    """Each message is a role and a text."""
    page.get_by_label("Chat").check()
    for place, (role, text) in enumerate(messages):
        if place:
            page.click("#add-message")
        page.get_by_label("Role").nth(place).select_option(role)
        page.locator("#messages textarea").nth(place).fill(text)
