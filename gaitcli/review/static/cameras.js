// The cameras page: polls each source's state and frame, and edits its zones.

import { fetchResponse, postAction, showToast, startPolling } from "./client.js";

const POLL_INTERVAL_MS = 2000;
const KEY_STEP = 0.01; // fraction of the frame per arrow key press
const DIRECTION_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

function cloneTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

function clampCoordinate(value) {
  return Math.round(Math.max(0, Math.min(1, value)) * 1000) / 1000;
}

/** Edits the zones of one `.camera` element. A zone is `{name, points}`, in fractions of the frame. */
class ZoneEditor {
  constructor(camera) {
    this.camera = camera;
    this.frame = camera.querySelector(".frame");
    this.savedZones = JSON.parse(camera.dataset.zones).map(([name, points]) => ({ name, points }));
    for (const button of camera.querySelectorAll("[data-method]")) {
      button.addEventListener("click", () => this[button.dataset.method]());
    }
    this.frame.querySelector("svg").addEventListener("click", (event) => this.addCorner(this.getPoint(event)));
    this.discardChanges();
  }

  getPoint({ clientX, clientY }) {
    const { left, top, width, height } = this.frame.getBoundingClientRect();
    return [(clientX - left) / width, (clientY - top) / height].map(clampCoordinate);
  }

  addZone() {
    let number = 1;
    while (this.zones.some((zone) => zone.name === `zone-${number}`)) number += 1;
    this.selectedZone = { name: `zone-${number}`, points: [] };
    this.zones.push(this.selectedZone);
    this.render();
  }

  addCorner(point) {
    this.selectedZone?.points.push(point);
    this.render();
  }

  addCenterCorner() {
    this.addCorner([0.5, 0.5]);
    this.frame.lastElementChild.focus();
  }

  removeLastCorner() {
    this.selectedZone.points.pop();
    this.render();
  }

  discardChanges() {
    this.zones = structuredClone(this.savedZones);
    this.selectedZone = null;
    this.render();
  }

  async saveZones() {
    const zones = structuredClone(this.zones);
    const result = await postAction("zones", { source: this.camera.dataset.source, zones });
    showToast(result.error ?? result.message, { isWarning: Boolean(result.error) });
    if (result.error) return;
    this.savedZones = zones;
    this.discardChanges();
  }

  render() {
    this.camera.querySelector(".zones").replaceChildren(...this.zones.map((zone) => this.createRow(zone)));
    this.renderSelection();
  }

  renderSelection() {
    for (const corner of this.frame.querySelectorAll(".corner")) corner.remove();
    this.frame.append(...(this.selectedZone?.points ?? []).map((point, index) => this.createCorner(point, index)));
    this.frame.classList.toggle("editing", Boolean(this.selectedZone));
    this.camera.querySelector(".drawing-tools").hidden = !this.selectedZone;
    this.camera.querySelectorAll(".zones li").forEach((row, index) => {
      row.classList.toggle("selected", this.zones[index] === this.selectedZone);
    });
    this.renderPolygons();
  }

  renderPolygons() {
    const svg = this.frame.querySelector("svg");
    svg.replaceChildren(...this.zones.map((zone) => {
      const polygon = document.createElementNS(svg.namespaceURI, "polygon");
      polygon.setAttribute("points", zone.points.join(" "));
      polygon.classList.toggle("selected", zone === this.selectedZone);
      return polygon;
    }));
    const isSaved = JSON.stringify(this.zones) === JSON.stringify(this.savedZones);
    this.camera.querySelector("[data-method=saveZones]").disabled = isSaved;
    this.camera.querySelector("[data-method=discardChanges]").disabled = isSaved && !this.selectedZone;
  }

  createRow(zone) {
    const row = cloneTemplate("zone-template");
    const input = row.querySelector("input");
    input.value = zone.name;
    input.addEventListener("input", () => {
      zone.name = input.value;
      this.renderPolygons();
    });
    row.querySelector(".edit").addEventListener("click", () => {
      this.selectedZone = zone;
      this.renderSelection();
    });
    row.querySelector(".danger").addEventListener("click", () => {
      this.zones.splice(this.zones.indexOf(zone), 1);
      this.selectedZone = null;
      this.render();
    });
    return row;
  }

  createCorner(point, index) {
    const corner = cloneTemplate("corner-template");
    corner.ariaLabel = `Corner ${index + 1}; arrow keys move it`;
    const moveCorner = (coordinates) => {
      point.splice(0, 2, ...coordinates.map(clampCoordinate));
      [corner.style.left, corner.style.top] = point.map((value) => `${100 * value}%`);
      this.renderPolygons();
    };
    corner.addEventListener("pointerdown", (event) => corner.setPointerCapture(event.pointerId));
    corner.addEventListener("pointermove", (event) => {
      if (corner.hasPointerCapture(event.pointerId)) moveCorner(this.getPoint(event));
    });
    corner.addEventListener("keydown", (event) => {
      const direction = DIRECTION_BY_KEY[event.key];
      if (!direction) return;
      event.preventDefault();
      moveCorner(point.map((value, axis) => value + direction[axis] * KEY_STEP));
    });
    moveCorner(point);
    return corner;
  }
}

/** Return a string that changes when the `cameras` elements need a reload: a source or a frame appears. */
function serializeLayout(cameras) {
  return JSON.stringify(cameras.map((camera) => [camera.dataset.source, camera.dataset.frameUrl]));
}

async function updateCameras() {
  const response = await fetchResponse("/cameras");
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const cameras = [...document.querySelectorAll(".camera")];
  const updatedCameras = [...page.querySelectorAll(".camera")];
  const isEditing = document.querySelector("[data-method=discardChanges]:enabled");
  if (!isEditing && serializeLayout(cameras) !== serializeLayout(updatedCameras)) return location.reload();
  for (const camera of cameras) {
    const updated = updatedCameras.find((other) => other.dataset.source === camera.dataset.source);
    if (updated) camera.querySelector("header").replaceWith(updated.querySelector("header"));
    const image = camera.querySelector(".frame img");
    if (image?.complete && updated?.dataset.frameUrl) image.src = `${updated.dataset.frameUrl}&time=${Date.now()}`;
  }
}

for (const camera of document.querySelectorAll(".camera[data-frame-url]")) new ZoneEditor(camera);
startPolling(updateCameras, POLL_INTERVAL_MS);
