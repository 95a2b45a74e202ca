// Tokens coloured by their surprise, with the alternatives on hover or focus.

import { barRow, byId, decimal, element, percent } from "./dom.js";

const HOTTEST_BITS = 16;
const box = byId("tokens");
const tip = byId("tip");
const tokenOf = new WeakMap();

const bits = (logprob) => Math.abs(logprob) / Math.LN2;
const visible = (text) => text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");

export function showTokens(tokens) {
  hideTip();
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const spans = document.createDocumentFragment();
  for (const token of tokens) spans.append(tokenSpan(token, decoder));
  box.replaceChildren(spans);
  if (box.firstChild) box.firstChild.tabIndex = 0;
  showTotals(tokens.map((token) => token.logprob).filter((logprob) => logprob !== null));
}

function tokenSpan(token, decoder) {
  // A character that spans several tokens is drawn by the last of them.
  const text = token.picture
    ? `image, ${token.picture} tokens`
    : decoder.decode(bytesOf(token.text), { stream: true });
  const span = element("span", { className: "token", tabIndex: -1 }, text.replaceAll("\n", "↵\n"));
  span.setAttribute("role", "button");
  span.classList.toggle("piece", !text);
  span.classList.toggle("picture", Boolean(token.picture));
  span.classList.toggle("written", Boolean(token.written));
  span.classList.toggle("unscored", token.logprob === null);
  if (token.logprob !== null) {
    span.style.setProperty("--surprise", Math.min(1, bits(token.logprob) / HOTTEST_BITS));
  }
  tokenOf.set(span, token);
  return span;
}

function bytesOf(spelling) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(spelling)) return new TextEncoder().encode(spelling);
  return Uint8Array.from(spelling.split("\\x").slice(1), (hex) => parseInt(hex, 16));
}

function showTotals(logprobs) {
  const sum = logprobs.reduce((total, logprob) => total + logprob, 0);
  const totals = {
    "Tokens scored": String(logprobs.length),
    Logprob: decimal(sum),
    Perplexity: logprobs.length ? decimal(Math.exp(-sum / logprobs.length), 1) : "none",
  };
  const pair = ([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value));
  byId("totals").replaceChildren(...Object.entries(totals).map(pair));
}

function tipContent({ logprob, picture, top }) {
  if (picture) return [element("p", {}, "An image is given, not predicted, so it has no score.")];
  if (logprob === null) return [element("p", {}, "A first token has no score: nothing precedes it.")];
  const rows = top
    .toSorted((a, b) => b.logprob - a.logprob)
    .map((each) => barRow(visible(each.text), Math.exp(each.logprob), each.logprob, each.actual));
  const summary = `${percent(Math.exp(logprob))} likely: ${bits(logprob).toFixed(1)} bits of surprise`;
  return [element("p", {}, summary), element("table", {}, element("tbody", {}, ...rows))];
}

function showTip(span) {
  hideTip();
  if (!tokenOf.has(span)) return;
  tip.replaceChildren(...tipContent(tokenOf.get(span)));
  tip.hidden = false;
  span.setAttribute("aria-describedby", tip.id);
  // A token's leading space may be left behind at the end of the line before.
  const [near] = [...span.getClientRects()].sort((a, b) => b.width - a.width);
  const { clientWidth, clientHeight } = document.documentElement;
  const left = Math.max(8, Math.min(near.left, clientWidth - tip.offsetWidth - 8));
  const [below, above] = [near.bottom + 8, near.top - tip.offsetHeight - 8];
  const top = below + tip.offsetHeight > clientHeight && above > 0 ? above : below;
  tip.style.left = `${left + scrollX}px`;
  tip.style.top = `${top + scrollY}px`;
}

function hideTip() {
  tip.hidden = true;
  box.querySelector("[aria-describedby]")?.removeAttribute("aria-describedby");
}

box.addEventListener("mouseover", ({ target }) => showTip(target));
box.addEventListener("mouseleave", () => showTip(document.activeElement));
box.addEventListener("focusout", hideTip);
// The tokens are one stop for the Tab key, which comes back to the one that was left.
box.addEventListener("focusin", ({ target }) => {
  box.querySelector('[tabindex="0"]').tabIndex = -1;
  target.tabIndex = 0;
  showTip(target);
});
box.addEventListener("keydown", (event) => {
  const { previousSibling: before, nextSibling: after } = event.target;
  const [left, right] = getComputedStyle(box).direction === "rtl" ? [after, before] : [before, after];
  const moves = {
    ArrowLeft: left,
    ArrowRight: right,
    ArrowUp: before,
    ArrowDown: after,
    Home: box.firstChild,
    End: box.lastChild,
  };
  if (!(event.key in moves) || event.altKey || event.metaKey) return;
  event.preventDefault();
  moves[event.key]?.focus();
});
addEventListener("keydown", ({ key }) => key === "Escape" && hideTip());
