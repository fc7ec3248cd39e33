// The page's state, HTTP requests and event handlers.

import { MAX_PHOTO_COUNT, listenForPhotos } from "./drop.js";
import {
  buildPanels,
  createElement,
  decodeMaps,
  hasFullResolutionValues,
  queryElement,
  queryElements,
  setMessage,
  showDownloads,
  showMaps,
  showPhoto,
  showPointer,
  showPointStatus,
} from "./show.js";

const PIXEL_REQUEST_DELAY_MS = 100;

class ConnectionError extends Error {}

let about = null;
// Each entry is a file and its edits. Only `currentEntry` also holds the server's responses.
let entries = [];
let currentEntry = null;
let pointer = null;
let isPinned = false;
let lastTask = Promise.resolve();
// The server's full-resolution values for one `pointer` and one `maps`.
let exactPixel = null;
let pixelTimer = null;
// Pending while a control is pressed, since rendering would move or replace it before its click event.
let controlRelease = Promise.resolve();

// A connection error has its own message, which the next response clears.
const getErrorMessage = (error) => (error instanceof ConnectionError ? null : error.message);

function reportConnectionError() {
  setMessage("#offline", "The server does not answer. Is it still running?");
  throw new ConnectionError();
}

// Tasks run sequentially, so each starts from the edits of the previous task.
function enqueueTask(task, onError) {
  lastTask = lastTask.then(async () => {
    document.body.classList.add("busy");
    try {
      await task();
    } catch (error) {
      await onError(getErrorMessage(error));
    }
    document.body.classList.remove("busy");
  });
}

async function sendRequest(path, body) {
  const response = await fetch(path, body && { method: "PUT", body }).catch(reportConnectionError);
  setMessage("#offline", null);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw Object.assign(new Error(error), { status: response.status });
}

async function describeModel() {
  about ??= await (await sendRequest("about")).json();
  queryElement("#model").replaceChildren("The model is ", createElement("b", about.name), `. ${about.origin}`);
}

async function uploadPhoto(entry) {
  const { file } = entry;
  await describeModel();
  if (file.size > about.upload_bytes) throw new Error(`${file.name}: over the limit of ${about.upload_bytes / 2 ** 20} MB`);
  // Cache the bytes, since the file may be modified or moved before it is uploaded again.
  entry.bytes ??= await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name}: cannot be read. Choose it again.`);
  });
  const response = await sendRequest(`predict?${new URLSearchParams({ name: file.name })}`, entry.bytes);
  entry.photo = decodeMaps(await response.json());
  entry.key = entry.photo.key;
  entry.edits ??= { points: [], fov: null, along_ray: false };
}

// The server evicts old photos from its cache and returns 410, in which case the photo is uploaded again.
async function requestWithReupload(entry, path, edits) {
  const sendEdits = () => sendRequest(`photos/${entry.key}/${path}`, JSON.stringify(edits));
  try {
    return await sendEdits();
  } catch (error) {
    if (error.status !== 410) throw error;
    await uploadPhoto(entry);
    return sendEdits();
  }
}

async function fetchMaps(entry, edits) {
  return decodeMaps(await (await requestWithReupload(entry, "maps", edits)).json());
}

// On a status in `statuses`, retain the points, fetch the uncorrected maps and return the error message. 422 means
// that more points are required, and 400 that the points are invalid.
async function applyEditsWithFallback(entry, edits, statuses = [400, 422]) {
  try {
    Object.assign(entry, { maps: await fetchMaps(entry, edits), edits });
    return null;
  } catch (error) {
    if (!statuses.includes(error.status)) throw error;
    Object.assign(entry, { maps: await fetchMaps(entry, { ...edits, points: [] }), edits });
    return error.message;
  }
}

// The edits that `entry.maps` were computed with, which omit points that the server refused.
const getAppliedEdits = (entry) => (entry.maps.metres.length ? entry.edits : { ...entry.edits, points: [] });

async function renderResult(errorMessage) {
  await controlRelease;
  const { id } = document.activeElement;
  showMaps(currentEntry, { onRemove: removePoint, onDownload: downloadFile });
  renderPointer();
  if (errorMessage) showPointStatus(errorMessage, true);
  if (id && document.activeElement === document.body) restoreFocus(id);
}

// Focuses the element that replaced the control `id`, or else the nearest one that is left.
function restoreFocus(id) {
  const fallback = id.startsWith("remove-")
    ? (queryElement("#points li:last-child button") ?? queryElement("#no-points"))
    : queryElement("#downloads button");
  (document.getElementById(id) ?? fallback).focus({ preventScroll: true });
}

// Shows the values of the downscaled maps at once, and requests the pixel's own when the pointer stops.
function renderPointer() {
  const entry = currentEntry;
  const pixel = { ...pointer, maps: entry.maps };
  const isCurrent = (other) => Boolean(other) && other.maps === currentEntry?.maps && other.x === pointer.x && other.y === pointer.y;
  const hasExactPixel = isCurrent(exactPixel);
  showPointer(entry, pointer, isPinned, hasExactPixel ? exactPixel.values : null);
  clearTimeout(pixelTimer);
  if (hasExactPixel || hasFullResolutionValues(entry)) return;
  pixelTimer = setTimeout(async () => {
    try {
      if (!isCurrent(pixel)) return;
      const response = await requestWithReupload(entry, `pixels/${pixel.x}/${pixel.y}`, getAppliedEdits(entry));
      pixel.values = await response.json();
    } catch {
      return; // the readout stays marked as approximate
    }
    if (!isCurrent(pixel)) return;
    exactPixel = pixel;
    renderPointer();
  }, PIXEL_REQUEST_DELAY_MS);
}

function openEntry(entry) {
  const handleError = (message) => {
    queryElement("#status").textContent = "No result.";
    setMessage("#problem", message);
  };
  enqueueTask(async () => {
    if (entry !== entries[queryElement("#photos").selectedIndex]) return;
    if (currentEntry) Object.assign(currentEntry, { bytes: null, photo: null, maps: null });
    currentEntry = null;
    queryElement("#result").hidden = true;
    queryElement("#measure").reset();
    setMessage("#problem", null);
    queryElement("#status").textContent = `Working on ${entry.file.name}…`;
    await uploadPhoto(entry);
    const errorMessage = await applyEditsWithFallback(entry, entry.edits);
    currentEntry = entry;
    isPinned = false;
    pointer = { x: entry.photo.width >> 1, y: entry.photo.height >> 1 };
    showPhoto(currentEntry, about);
    await renderResult(errorMessage);
    queryElement("#result").hidden = false;
    // On a phone, the introduction fills the first screen.
    if (queryElement("#panels").getBoundingClientRect().top > 0.7 * innerHeight) queryElement("#status").scrollIntoView();
  }, handleError);
}

function addPhotos(files) {
  if (files.length > MAX_PHOTO_COUNT) {
    return setMessage("#problem", `That is over ${MAX_PHOTO_COUNT} photos. For so many, use the command “sigmadepth predict”.`);
  }
  const added = files.map((file) => ({ file, downloads: new Map() }));
  entries = [...entries, ...added].slice(-MAX_PHOTO_COUNT);
  const options = entries.map(({ file }, index) => createElement("option", `${index + 1}. ${file.name}`));
  queryElement("#photos").replaceChildren(...options);
  queryElement("#photos").selectedIndex = entries.indexOf(added[0]);
  queryElement("#chooser").hidden = entries.length < 2;
  openEntry(added[0]);
}

// Enqueues `task` for `currentEntry`. On failure, the previous edits are rendered again.
function enqueueForCurrentEntry(task) {
  const entry = currentEntry;
  if (entry) enqueueTask(async () => entry === currentEntry && task(entry), renderResult);
}

function updateEdits(change, onApplied = () => {}) {
  enqueueForCurrentEntry(async (entry) => {
    const edits = { ...entry.edits, ...change(entry.edits) };
    showPointStatus("Updating the maps…");
    const errorMessage = await applyEditsWithFallback(entry, edits, [422]);
    onApplied();
    await renderResult(errorMessage);
  });
}

function removePoint(point) {
  enqueueForCurrentEntry(async (entry) => {
    const points = entry.edits.points.filter((candidate) => candidate !== point);
    await renderResult(await applyEditsWithFallback(entry, { ...entry.edits, points }));
  });
}

// `entry.downloads` holds the progress of each running download, or the error message of a failed one.
async function downloadFile(suffix) {
  const entry = currentEntry;
  if (!entry || entry.downloads.get(suffix)?.isRunning) return;
  const setState = (state) => {
    entry.downloads.set(suffix, state);
    if (entry === currentEntry) showDownloads(entry);
  };
  setState({ isRunning: true });
  try {
    // Wait for the edits that were typed before the click, but let later edits run during the transfer.
    const { edits, stem } = await new Promise((resolve, reject) =>
      enqueueTask(() => resolve({ edits: getAppliedEdits(entry), stem: entry.maps.stem }), reject),
    );
    const response = await requestWithReupload(entry, `files/${suffix}`, edits);
    const totalBytes = Number(response.headers.get("Content-Length"));
    let receivedBytes = 0;
    const byteCounter = new TransformStream({
      transform(chunk, controller) {
        receivedBytes += chunk.length;
        setState({ isRunning: true, receivedBytes, totalBytes });
        controller.enqueue(chunk);
      },
    });
    const headers = { "Content-Type": "application/octet-stream" };
    const href = URL.createObjectURL(await new Response(response.body.pipeThrough(byteCounter), { headers }).blob());
    createElement("a", "", { href, download: `${stem}_${suffix}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    setState({});
  } catch (error) {
    setState({ errorMessage: getErrorMessage(error) });
  }
}

function movePointer(x, y, shouldPin) {
  if (!currentEntry) return;
  const clampIndex = (value, size) => Math.min(Math.max(Math.floor(value), 0), size - 1);
  pointer = { x: clampIndex(x, currentEntry.photo.width), y: clampIndex(y, currentEntry.photo.height) };
  isPinned = shouldPin;
  // Unpinning disables the form, whose focused control would lose the focus to the body.
  if (!isPinned && queryElement("#measure:focus-within")) queryElement("#panels").focus({ preventScroll: true });
  renderPointer();
}

function addPointerListeners(view) {
  let startedOnPin = false;
  const trackPointer = ({ clientX, clientY }, shouldPin) => {
    const { left, top, width, height } = view.getBoundingClientRect();
    const { photo } = currentEntry;
    movePointer(((clientX - left) / width) * photo.width, ((clientY - top) / height) * photo.height, shouldPin);
  };
  view.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    startedOnPin = event.target.matches(".pointer");
    view.setPointerCapture(event.pointerId);
    // A touch may start a scroll, so it pins only on horizontal movement or on pointerup.
    if (event.pointerType !== "touch") trackPointer(event, true);
  });
  view.addEventListener("pointermove", (event) => {
    const isDragging = view.hasPointerCapture(event.pointerId);
    const mayScroll = event.pointerType === "touch" && Math.abs(event.movementY) >= Math.abs(event.movementX) && !startedOnPin;
    if (isDragging ? !mayScroll : !isPinned) trackPointer(event, isDragging);
  });
  view.addEventListener("pointerup", (event) => view.hasPointerCapture(event.pointerId) && trackPointer(event, true));
}

buildPanels();
queryElements(".view").forEach(addPointerListeners);
listenForPhotos(queryElement("#file"), addPhotos, (message) => setMessage("#problem", message));
enqueueTask(describeModel, (message) => setMessage("#problem", message));

queryElement("#panels").addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const direction = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (direction) {
    event.preventDefault();
    const step = event.shiftKey ? 1 : Math.ceil(currentEntry.photo.width / 100);
    movePointer(pointer.x + step * direction[0], pointer.y + step * direction[1], true);
  } else if (isPinned && /^[\d.,]$/.test(event.key)) {
    queryElement("#distance").focus({ preventScroll: true }); // the input then receives this keystroke
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && currentEntry) movePointer(pointer.x, pointer.y, false);
});
document.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || !event.target.closest("section :is(button, label)")) return;
  controlRelease = new Promise((resolve) => {
    // The timeout lets the click event, which follows pointerup, be dispatched first.
    for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
      document.addEventListener(type, () => setTimeout(resolve), { once: true });
    }
  });
});
queryElement("#unpin").addEventListener("click", () => movePointer(pointer.x, pointer.y, false));
queryElement("#photos").addEventListener("change", (event) => openEntry(entries[event.target.selectedIndex]));

queryElement("#measure").addEventListener("submit", (event) => {
  event.preventDefault();
  const point = { ...pointer, distance: queryElement("#distance").value };
  const isElsewhere = ({ x, y }) => x !== point.x || y !== point.y;
  updateEdits(
    ({ points }) => ({ points: [...points.filter(isElsewhere), point] }),
    () => queryElement("#distance").value === point.distance && queryElement("#measure").reset(),
  );
});
queryElement("#fov").addEventListener("change", ({ target: { value } }) =>
  updateEdits(() => ({ fov: value ? Number(value) : null })),
);
queryElement("#along-ray").addEventListener("change", ({ target: { checked } }) =>
  updateEdits(() => ({ along_ray: checked })),
);
