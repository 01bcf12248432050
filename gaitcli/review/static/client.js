// Requests to the server, the toast that reports their results, and the undo stack.

const TOAST_TIMEOUT_MS = 8000;
const toast = document.getElementById("toast");
const undoStack = [];
let toastTimer;
let isBusy = false;

/** Fetch `url`. If the session has ended, reload the page, which redirects to the login form. */
export async function fetchResponse(url, options) {
  const response = await fetch(url, options);
  if (response.status === 401 || response.redirected) location.reload();
  return response;
}

/** Call the async `callback` every `intervalMs` while the tab is visible. Calls never overlap. */
export async function startPolling(callback, intervalMs) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (document.hidden) continue;
    const isOffline = await callback().then(() => false, () => true);
    document.getElementById("offline").hidden = !isOffline;
  }
}

/** Show `message` as text. A warning stays until it is closed. */
export function showToast(message, { isWarning = false, canUndo = false } = {}) {
  clearTimeout(toastTimer);
  toast.querySelector("p").textContent = message;
  document.getElementById("announcement").textContent = message;
  document.getElementById("undo").hidden = !canUndo;
  toast.classList.toggle("warning", isWarning);
  toast.hidden = false;
  if (!isWarning) toastTimer = setTimeout(() => (toast.hidden = true), TOAST_TIMEOUT_MS);
}

/** POST `body` to /api/`action`. Return the JSON result, which has `error` if the request failed. */
export async function postAction(action, body) {
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetchResponse(`/api/${action}`, { method: "POST", headers, body: JSON.stringify(body) });
    return await response.json();
  } catch {
    return { error: "The server did not answer. Reload the page to see whether the change was made." };
  }
}

/** Replace the page's content with its current version, and dispatch "refreshed" on the document. */
export async function refreshPage() {
  const response = await fetchResponse(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const main = document.querySelector("main");
  main.replaceChildren(...page.querySelector("main").childNodes);
  main.focus({ preventScroll: true });
  document.dispatchEvent(new Event("refreshed"));
}

/** Run the async `task` unless another is running, so that a double tap does not act on the next item. */
export async function runExclusively(task) {
  if (isBusy) return;
  isBusy = document.body.ariaBusy = true;
  try {
    await task();
  } finally {
    isBusy = document.body.ariaBusy = false;
  }
}

/** Show the `result` of an action, and the page's new content. */
export async function applyResult(result) {
  if (result.location) return location.assign(result.location);
  if (result.undo) undoStack.push(result.undo);
  await refreshPage().catch(console.error);
  const warnings = result.warnings ?? [];
  showToast([result.error ?? result.message, ...warnings].join("\n"), {
    isWarning: Boolean(result.error) || warnings.length > 0,
    canUndo: Boolean(result.undo),
  });
}

/** Revert the latest action that has not been reverted. */
export async function undoLatestAction() {
  const undo = undoStack.pop();
  if (undo) await applyResult({ ...(await postAction(undo.action, undo.body)), undo: null });
  else showToast("There is nothing to undo.");
}

document.getElementById("close-toast").addEventListener("click", () => (toast.hidden = true));
document.getElementById("undo").addEventListener("click", () => runExclusively(undoLatestAction));
