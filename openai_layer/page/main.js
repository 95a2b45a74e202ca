// Wires the form to the requests, and their replies to the cards.

import { fetchTokens, labelsRequest, send, tokensRequest, useKey } from "./api.js";
import { addImage, addMessage, readMessages } from "./chat.js";
import { barRow, byId, element, percent } from "./dom.js";
import { Panel } from "./panel.js";
import { showTokens } from "./tokens.js";

const form = byId("form");
const surprise = new Panel("surprise");
const shares = new Panel("shares");
const modes = {
  text: {
    labels: "elevator\nstairs\nfoot\nhelicopter",
    hint: "Each is scored as what comes next, after a space.",
  },
  chat: {
    labels: "Yes\nNo",
    hint: "Each is scored as the whole of the reply.",
  },
};
let models = [];
let mode = null;

const model = () => models[byId("model").selectedIndex];

function complain(message) {
  Object.assign(byId("problem"), { hidden: !message, textContent: message });
}

function setMode(next) {
  if (mode) modes[mode].labels = byId("labels").value;
  form.elements.mode.value = mode = next;
  byId("labels").value = modes[mode].labels;
  byId("labels-hint").textContent = modes[mode].hint;
  byId("text-mode").hidden = mode !== "text";
  byId("chat-mode").hidden = mode !== "chat";
}

/** Offers only what the chosen model can do. */
function fitModel() {
  const { chat, completions, images, prompt_logprobs: scoresPrompt } = model().capabilities;
  const [textMode, chatMode] = form.elements.mode;
  textMode.disabled = !completions;
  chatMode.disabled = !chat;
  if (!chat || !completions) setMode(chat ? "chat" : "text");
  byId("add-image").hidden = byId("drop-hint").hidden = !images;
  byId("labels-field").hidden = !scoresPrompt;
  const newTokens = byId("new-tokens");
  newTokens.min = scoresPrompt ? 0 : 1;
  if (!scoresPrompt && !newTokens.valueAsNumber) newTokens.value = 32;
}

function showShares({ candidates, best, total_logprob: total }) {
  const rows = candidates
    .toSorted((a, b) => b.probability - a.probability)
    .map((each) => barRow(each.text.trim(), each.probability, each.logprob, each.index === best));
  byId("bars").replaceChildren(...rows);
  byId("mass").textContent =
    `Together these labels hold ${percent(Math.exp(total))} of the model's probability.`;
}

async function score() {
  const context = mode === "text" ? { prompt: byId("text").value } : { messages: readMessages() };
  if (!(context.prompt ?? context.messages).length) return complain("There is nothing to score.");
  complain("");
  byId("status").textContent = "Scoring";
  const typed = byId("labels-field").hidden ? [] : byId("labels").value.split("\n");
  const labels = [...new Set(typed.map((line) => line.trim()).filter(Boolean))];
  const request = tokensRequest(model(), context, byId("new-tokens").valueAsNumber);
  const shown = [surprise.show(request, fetchTokens, showTokens)];
  if (labels.length) shown.push(shares.show(labelsRequest(model(), context, labels), send, showShares));
  else shares.hide();
  if ((await Promise.all(shown)).every(Boolean)) byId("status").textContent = "Scored";
}

async function takeImages(files) {
  try {
    if (!model()?.capabilities.images) throw new Error("This model does not take images.");
    complain("");
    setMode("chat");
    for (const file of files) {
      if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
      await addImage(file);
    }
  } catch (error) {
    complain(error.message);
  }
}

/** Lists the models, or asks for the key that the server wants first. */
async function connect(key) {
  try {
    if (key) useKey(key);
    models = (await send({ path: "v1/models" })).data;
    byId("model").replaceChildren(...models.map(({ id }) => element("option", {}, id)));
    fitModel();
    complain("");
    byId("key-form").hidden = true;
    byId("model").hidden = byId("run").disabled = false;
  } catch (error) {
    if (error.status !== 401) return complain(error.message);
    complain(key ? error.message : "");
    byId("key-form").hidden = false;
    byId("model").hidden = true;
    byId("key").focus();
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  connect(byId("key").value.trim());
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  score();
});
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("run").click();
});
for (const radio of form.elements.mode) radio.addEventListener("change", () => setMode(radio.value));
byId("model").addEventListener("change", fitModel);
byId("add-image").addEventListener("click", () => byId("file").click());
byId("file").addEventListener("change", ({ target }) => {
  takeImages([...target.files]);
  target.value = ""; // so that the same file can be chosen again
});
addEventListener("paste", (event) => {
  // Office programs put a picture of copied text beside the text itself.
  const { files, types } = event.clipboardData;
  if (files.length && !types.includes("text/plain")) takeImages([...files]);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") takeImages([...event.dataTransfer.files]);
  });
}

addMessage("user", "Is the Eiffel Tower in Paris? Answer Yes or No.");
setMode("text");
await connect();
