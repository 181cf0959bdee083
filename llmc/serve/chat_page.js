// The page at /. Text from the model or the server enters it only as text nodes, and never as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
let messages = [];
let running = null;  // the AbortController of the reply that is coming

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  element.className = className;
  return element;
}

// The paths are relative, so that the page also works behind a proxy's prefix.
async function ask(path, options = {}) {
  const key = byId("key").value.trim();
  const response = await fetch(path, {...options, headers: key ? {Authorization: `Bearer ${key}`} : {}});
  if (response.ok) return response;
  if (response.status === 401) byId("key").hidden = false;
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error.message ?? `the server answered ${response.status}`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ;) {
    const {value, done} = await reader.read();
    if (done) throw new Error("the connection was cut");
    const whole = (unread + value).split("\n\n");
    unread = whole.pop();
    for (const event of whole) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
}

// Fills in `reply` and its `article` as the deltas come.
async function stream(conversation, reply, article, signal) {
  const system = byId("system").value, temperature = byId("temperature").value;
  const body = JSON.stringify({
    messages: system ? [{role: "system", content: system}, ...conversation] : conversation,
    temperature: temperature ? Number(temperature) : null,
    stream: true,
  });
  const reasoning = add(article, "details"), content = add(article, "div", "", "content"), log = byId("log");
  add(reasoning, "summary", "Reasoning");
  reasoning.hidden = true;
  for await (const event of events(await ask("v1/chat/completions", {method: "POST", body, signal}))) {
    if (event.error) throw new Error(event.error.message);
    const {delta, finish_reason} = event.choices[0];
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;  // unless the reader has scrolled up
    if (delta.reasoning_content) reasoning.hidden = false;
    reasoning.append(delta.reasoning_content ?? "");
    content.append(delta.content ?? "");
    reply.content += delta.content ?? "";
    if (finish_reason === "length") add(article, "small", "The context is full.");
    if (follows) log.scrollTop = log.scrollHeight;
  }
}

async function send() {
  const question = {role: "user", content: byId("message").value}, reply = {role: "assistant", content: ""};
  if (!question.content.trim()) return;
  const conversation = messages, log = byId("log");
  const asked = add(log, "article", question.content, "user"), answered = add(log, "article", "", "assistant");
  log.scrollTop = log.scrollHeight;
  byId("message").value = byId("problem").textContent = "";
  byId("send").textContent = "Stop";
  running = new AbortController();
  try {
    await stream([...conversation, question], reply, answered, running.signal);
    conversation.push(question, reply);
  } catch (error) {
    if (error.name !== "AbortError") byId("problem").textContent = error.message;
    if (reply.content) {
      conversation.push(question, reply);
    } else {  // the message goes back to be sent again
      asked.remove();
      answered.remove();
      byId("message").value ||= question.content;
    }
  }
  running = null;
  byId("send").textContent = "Send";
}

async function showModel() {
  try {
    const {data} = await (await ask("v1/models")).json();
    document.title = byId("model").textContent = data[0].id;
    byId("problem").textContent = "";
  } catch (error) {
    byId("problem").textContent = error.message;
  }
}

byId("form").onsubmit = (event) => {
  event.preventDefault();
  running ? running.abort() : send();
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send();
};
byId("clear").onclick = () => {
  running?.abort();
  messages = [];
  byId("log").replaceChildren();
  byId("problem").textContent = "";
};
byId("key").onchange = showModel;
showModel();
