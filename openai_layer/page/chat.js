// The editor of messages and their images.

import { byId, element } from "./dom.js";

const list = byId("messages");

export function addMessage(role, text = "") {
  const item = byId("message").content.firstElementChild.cloneNode(true);
  item.querySelector("select").value = role;
  item.querySelector("textarea").value = text;
  item.querySelector(".remove").addEventListener("click", () => {
    item.remove();
    byId("add-message").focus();
  });
  list.append(item);
  return item;
}

const roleOf = (item) => item?.querySelector("select").value;

/** Puts an image into the user's last message. */
export async function addImage(file) {
  const src = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
  const item = [...list.children].findLast((each) => roleOf(each) === "user") ?? addMessage("user");
  const remove = element("button", { type: "button", className: "remove" }, "×");
  remove.setAttribute("aria-label", `Remove ${file.name}`);
  const figure = element("figure", {}, element("img", { src, alt: file.name }), remove);
  remove.addEventListener("click", () => {
    figure.remove();
    item.querySelector("textarea").focus();
  });
  item.querySelector(".images").append(figure);
}

/** In OpenAI's form, without those that are empty. */
export function readMessages() {
  const messages = [...list.children].map((item) => {
    const text = item.querySelector("textarea").value;
    const parts = [...item.querySelectorAll("img")].map((image) => ({
      type: "image_url",
      image_url: { url: image.src, detail: "low" },
    }));
    if (parts.length && text) parts.push({ type: "text", text });
    return { role: roleOf(item), content: parts.length ? parts : text };
  });
  return messages.filter((message) => message.content);
}

byId("add-message").addEventListener("click", () => {
  const role = roleOf(list.lastElementChild) === "user" ? "assistant" : "user";
  addMessage(role).querySelector("textarea").focus();
});
