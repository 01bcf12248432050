// The buttons, dialogs and keyboard shortcuts of the queue, the timeline and the people pages.
// A button names its command in `data-command`; the enclosing `data-item` element holds the arguments.

import {
  applyResult, fetchResponse, postAction, refreshPage, runExclusively, startPolling, undoLatestAction,
} from "./client.js";

const POLL_INTERVAL_MS = 5000;
const STEP_BY_KEY = { j: 1, arrowright: 1, k: -1, arrowleft: -1 };
let selectedRef = null;
let selectedIndex = 0;

/** Show the dialog `id` with `message`. Resolve to its form's values, or to null if it is cancelled. */
function showDialog(id, message = "") {
  const dialog = document.getElementById(id);
  const form = dialog.querySelector("form");
  const messageElement = dialog.querySelector(".message");
  if (messageElement) messageElement.textContent = message;
  dialog.showModal();
  return new Promise((resolve) => {
    let values = null;
    form.onsubmit = (event) => (values = Object.fromEntries(new FormData(form, event.submitter)));
    dialog.onclose = () => resolve(values);
  });
}

async function askToProceed(message, buttonLabel) {
  document.getElementById("proceed").textContent = buttonLabel;
  return (await showDialog("question-dialog", message)) !== null;
}

/** Confirm the pass `body.ref`, asking first if it matches another person. Return null if the user declines. */
async function confirmPass(body) {
  const result = await postAction("confirm", body);
  if (!result.can_force) return result;
  return (await askToProceed(result.error, "Enrol anyway")) ? postAction("confirm", { ...body, force: true }) : null;
}

// Each command takes the item's dataset, and returns the server's result or null if the user cancels.
const COMMANDS = {
  confirm: ({ ref, name }) => confirmPass({ ref, name }),
  dismiss: ({ ref }) => postAction("dismiss", { ref }),
  async choosePerson({ ref }) {
    const values = await showDialog("person-dialog");
    return values && confirmPass({ ref, name: values.name });
  },
  async addPerson({ ref }) {
    document.querySelector("#new-person-dialog form").reset();
    let result = {};
    do {
      const values = await showDialog("new-person-dialog", result.error);
      result = values && (await confirmPass({ ref, ...values, expires: values.expires || null }));
    } while (result?.error);
    return result;
  },
  async correct({ ref, hasWalks }) {
    const checkbox = document.querySelector("#person-dialog [name=enrol]");
    checkbox.closest("label").hidden = !hasWalks;
    checkbox.checked = false;
    const values = await showDialog("person-dialog");
    if (!values) return null;
    const body = { ref, name: values.name || null };
    return values.enrol && values.name ? confirmPass(body) : postAction("relabel", body);
  },
  async move({ name, walk, version }) {
    const values = await showDialog("person-dialog");
    return values && postAction("move", { name, walk: Number(walk), version, to: values.name });
  },
  async deleteWalk({ name, walk, version }, { question }) {
    const body = { name, walk: Number(walk), version };
    return (await askToProceed(question, "Delete")) ? postAction("delete-walk", body) : null;
  },
  async forget({ name }, { question }) {
    return (await askToProceed(question, "Forget")) ? postAction("forget", { name }) : null;
  },
};

function listPasses() {
  return [...document.querySelectorAll(".pass")];
}

function selectPass(index, shouldFocus) {
  const passes = listPasses();
  selectedIndex = Math.max(0, Math.min(index, passes.length - 1));
  selectedRef = passes[selectedIndex]?.dataset.ref;
  passes.forEach((pass, passIndex) => pass.classList.toggle("selected", passIndex === selectedIndex));
  if (shouldFocus) passes[selectedIndex]?.focus();
}

async function updatePendingCount() {
  const state = await (await fetchResponse("/api/queue")).json();
  const badge = document.getElementById("pending-count");
  badge.textContent = state.pending_count;
  badge.hidden = !state.pending_count;
  const button = document.getElementById("show-new");
  if (!button || !state.latest_ref || state.latest_ref === button.dataset.latestRef) return;
  // Cards that moved by themselves would turn a tap into a confirmation of the wrong pass.
  if (listPasses().length) button.hidden = false;
  else await runExclusively(refreshPage);
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.id === "show-new") runExclusively(refreshPage);
  if (button?.matches(".cancel")) button.closest("dialog").close();
  if (!button?.dataset.command) return;
  runExclusively(async () => {
    const result = await COMMANDS[button.dataset.command](button.closest("[data-item]").dataset, button.dataset);
    if (result) await applyResult(result);
  });
});

document.addEventListener("focusin", ({ target }) => {
  const pass = target.closest(".pass");
  if (pass) selectPass(listPasses().indexOf(pass), false);
});

document.addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, textarea, select")) return;
  const key = event.key.toLowerCase();
  const dialog = document.querySelector("dialog[open]");
  const scope = dialog ?? document.querySelector(".pass.selected");
  const button = scope?.querySelector(`[aria-keyshortcuts="${CSS.escape(key)}"]`);
  if (button) button.click();
  else if (dialog) return;
  else if (key === "u") runExclusively(undoLatestAction);
  else if (scope && key in STEP_BY_KEY) selectPass(selectedIndex + STEP_BY_KEY[key], true);
  else return;
  event.preventDefault();
});

document.addEventListener("refreshed", () => {
  const index = listPasses().findIndex((pass) => pass.dataset.ref === selectedRef);
  selectPass(index < 0 ? selectedIndex : index, true);
  updatePendingCount();
});

selectPass(0, false);
startPolling(updatePendingCount, POLL_INTERVAL_MS);
