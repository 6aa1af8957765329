// Keeps the page fresh, and sends its forms. The server renders everything but the trends.

import { drawTrends } from "./trends.js";
import { update } from "./update.js";

const REFRESH_MILLISECONDS = 2000;
const NOTICE_MILLISECONDS = 6000;
const NO_ACCESS = "You no longer have access. Reload the page to sign in again.";

const main = document.querySelector("main");
const element = (id) => document.getElementById(id);
const isSignedOut = (response) => response.type === "opaqueredirect" || [401, 403].includes(response.status);
let refreshTimer, noticeTimer, latestRefresh;

// While the page cannot be refreshed, it keeps the last figures, dimmed, and whatever was typed.
function showTrouble(text) {
  const isTrouble = Boolean(text);
  element("trouble").hidden = !isTrouble;
  if (element("trouble").textContent !== text) element("trouble").textContent = text;
  if (document.body.classList.contains("stale") !== isTrouble) {
    document.body.classList.toggle("stale", isTrouble);
    element("freshness").textContent = isTrouble ? `Stale since ${new Date().toLocaleTimeString()}` : "Live";
  }
}

async function fetchPage() {
  let response, page;
  try {
    response = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(30_000) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return { trouble: "The page's server does not answer. This page tries again by itself." };
  }
  if (isSignedOut(response)) return { trouble: NO_ACCESS };
  if (!page.getElementById("freshness")) return { trouble: `The page's server answered ${response.status}.` };
  if (response.status === 503) {
    const [title, ...details] = [...page.querySelectorAll("main h1, main p")].map((each) => each.textContent);
    return { trouble: `${title}. ${details.join(" ")}` };
  }
  return { page };
}

// Once a search has found a message, the page is that message's.
function keepAddress() {
  const address = main.querySelector("[data-address]")?.dataset.address;
  if (address) history.replaceState(null, "", address);
}

async function refresh() {
  clearTimeout(refreshTimer);
  const thisRefresh = (latestRefresh = Symbol());
  // A tab in the background asks nothing of the store.
  const { page, trouble = "" } = document.hidden ? {} : await fetchPage();
  if (thisRefresh !== latestRefresh) return;
  if (page || trouble) showTrouble(trouble);
  if (page) {
    document.title = page.title;
    update(main, page.querySelector("main"));
    drawTrends(main);
    keepAddress();
  }
  refreshTimer = setTimeout(refresh, REFRESH_MILLISECONDS);
}

function notify(text, tone) {
  clearTimeout(noticeTimer);
  Object.assign(element("notice"), { textContent: text, className: tone });
  if (tone === "done") noticeTimer = setTimeout(() => notify("", ""), NOTICE_MILLISECONDS);
}

function isConfirmed(question, verb) {
  const dialog = element("confirm");
  element("question").textContent = question;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

// By its token, the server knows a request that has been sent again.
async function post(address, fields) {
  const body = new URLSearchParams({ ...fields, token: crypto.getRandomValues(new Uint32Array(4)).join("-") });
  let response;
  try {
    response = await fetch(address, { method: "POST", body, redirect: "manual" });
    return await response.json();
  } catch {
    if (response && isSignedOut(response)) return { error: `Nothing was done. ${NO_ACCESS}` };
    return { error: "There was no clear answer. Look at the page to see whether the change was made." };
  }
}

// The form is read once, so a refresh cannot change what is asked or done.
async function act(form) {
  const [address, fields, verb] = [form.action, Object.fromEntries(new FormData(form)), form.innerText.trim()];
  notify("Working…", "busy");
  let answer = await post(address, fields);
  if (answer.question) {
    notify("", "");
    if (!(await isConfirmed(answer.question, verb))) return;
    for (const step of answer.steps) {
      const { done = "", totals } = answer;
      notify(`${done} Working…`, "busy");
      answer = await post(address, { ...fields, ...step, ...totals, confirmed: "yes" });
      if (answer.error) return notify(`${done} ${answer.error}`.trim(), "error");
    }
  }
  if (answer.error) return notify(answer.error, "error");
  // The focus leaves the fields and the button, so that a second Enter does not send the emptied form.
  if (form.contains(document.activeElement)) form.focus();
  form.reset();
  notify(answer.done, "done");
}

// One action at a time, from the press until the page shows what it did.
main.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (main.ariaDisabled) return;
  main.ariaDisabled = "true";
  try {
    await act(event.target);
    await refresh();
  } finally {
    main.ariaDisabled = null;
  }
});

// The second half of a double click may land on a button that has only just appeared there.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") notify("", "");
  if (event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    element("search").focus();
    element("search").select();
  }
});
element("notice").addEventListener("click", () => notify("", ""));
document.addEventListener("visibilitychange", refresh);

drawTrends(main);
keepAddress();
refreshTimer = setTimeout(refresh, REFRESH_MILLISECONDS);
