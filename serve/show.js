// Renders the server's responses. User input is always set as textContent, never as HTML.

export const queryElement = (selector) => document.querySelector(selector);
export const queryElements = (selector) => [...document.querySelectorAll(selector)];
export const createElement = (tag, text = "", properties = {}) =>
  Object.assign(document.createElement(tag), { textContent: text }, properties);
export const setMessage = (selector, text) =>
  Object.assign(queryElement(selector), { textContent: text ?? "", hidden: !text });

const formatPercent = (fraction) =>
  `${fraction > 0 && fraction < 0.095 ? (100 * fraction).toFixed(1) : Math.round(100 * fraction)}%`;
const formatNumber = (value) => (value >= 1000 || value === 0 ? value.toFixed(0) : value.toPrecision(3));
const formatCount = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const formatBytes = (count) =>
  count >= 1e6 ? `${(count / 1e6).toFixed(count < 1e7 ? 1 : 0)} MB` : `${Math.ceil(count / 1e3)} kB`;

const FOV_NOTES = {
  argument: "Clear it to use the photo's own EXIF tags, if it has any.",
  exif: "This value is from the photo's EXIF tags.",
  assumed: "The photo does not record it.",
};

export const hasFullResolutionValues = ({ photo, maps }) =>
  maps.values.depth.width === photo.width && maps.values.depth.height === photo.height;

export function decodeMaps(response) {
  for (const map of Object.values(response.values)) {
    const text = atob(map.data);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    map.data = new Float32Array(bytes.buffer);
  }
  return response;
}

function getValueAt({ photo, maps }, name, { x, y }) {
  const { height, width, data } = photo.values[name] ?? maps.values[name];
  return data[Math.floor(((y + 0.5) * height) / photo.height) * width + Math.floor(((x + 0.5) * width) / photo.width)];
}

function positionNode(node, { photo }, { x, y }) {
  node.style.left = `${(100 * (x + 0.5)) / photo.width}%`;
  node.style.top = `${(100 * (y + 0.5)) / photo.height}%`;
  return node;
}

export function buildPanels() {
  for (const panel of queryElements("figure")) {
    const view = createElement("div", "", { className: "view" });
    view.append(
      createElement("img", "", { draggable: false }),
      createElement("div"),
      createElement("i", "", { className: "pointer" }),
    );
    const frame = createElement("div", "", { className: "frame" });
    frame.append(view);
    const enlarge = createElement("button", "Enlarge", { type: "button" });
    enlarge.addEventListener("click", () => {
      enlarge.textContent = panel.classList.toggle("large") ? "Shrink" : "Enlarge";
      enlarge.scrollIntoView({ block: "center" });
    });
    const scale = [
      createElement("img", "", { className: "bar", alt: "" }),
      createElement("div", "", { className: "ticks" }),
    ];
    panel.querySelector("h2").after(enlarge, frame, ...("scale" in panel.dataset ? scale : []));
  }
}

export function showPhoto({ photo }, about) {
  setMessage("#warning", photo.warning && `Unfamiliar photo. ${photo.warning}`);
  const aspect = photo.width / photo.height;
  queryElement("#panels").style.setProperty("--aspect", aspect);
  queryElement("#panels").classList.toggle("wide", aspect > 2);
  queryElement("#panels").classList.toggle("tall", aspect < 1);
  queryElement("#winner").hidden = photo.members.length < 2;
  queryElement("#invalid").hidden = !photo.has_invalid;
  queryElement("#tied").hidden = !photo.values.winner.data.includes(-1);
  const activeMembers = photo.members.filter((member) => member.mean_weight > 0);
  queryElement("#members").replaceChildren(
    ...activeMembers.map(({ name, colour, won, mean_weight }) => {
      const memberDescription = Object.hasOwn(about.members, name) ? ` (${about.members[name]})` : "";
      const statistics = `leads on ${formatPercent(won)} of the pixels, mean weight ${formatPercent(mean_weight)}`;
      const item = createElement("li", `${name}${memberDescription}: ${statistics}`);
      item.prepend(createElement("i"));
      item.firstChild.style.background = `rgb(${colour})`;
      return item;
    }),
  );
}

export function showMaps(photoEntry, { onRemove, onDownload }) {
  const { file, photo, maps, edits } = photoEntry;
  const unit = maps.relative ? "no unit" : "m";
  const level = formatPercent(maps.probability);
  queryElement("#status").textContent = maps.relative
    ? `${file.name}: relative depth, which has no unit. Larger is farther. Two measured points, one near and one far, give it a unit.`
    : `${file.name}: depth in metres.`;
  queryElement("#depth h2").textContent = `${maps.relative ? "Relative depth" : "Depth"} (${unit})`;
  queryElement("#sigma h2").textContent = `Uncertainty: sigma (${unit})`;
  queryElement("#sigma-meaning").textContent = maps.calibrated
    ? "Sigma is one standard deviation: the true depth is within one sigma about two times in three." +
      (maps.values.low ? ` The “${level} sure” range holds it ${level} of the time.` : "")
    : "This model's sigma is not calibrated: it shows where the depth is less sure, but not by how much.";
  queryElement("#shape").hidden = !maps.pictures.shape;
  queryElement("#scale-sigma").textContent = formatPercent(maps.scale_sigma);
  for (const [key, src] of Object.entries({ ...photo.pictures, ...maps.pictures })) {
    Object.assign(queryElement(`#${key} .view img`), { src, alt: queryElement(`#${key} h2`).textContent });
  }
  for (const [key, { ticks, bar }] of Object.entries(maps.scales)) {
    const [low, middle, high] = ticks.map(formatNumber);
    queryElement(`#${key} .bar`).src = bar;
    const labels = [ticks[0] > 0 ? `${low} or less` : low, middle, `${high} or more`];
    queryElement(`#${key} .ticks`).replaceChildren(...labels.map((label) => createElement("span", label)));
  }
  showPoints(photoEntry, onRemove);
  const fovInput = queryElement("#fov");
  fovInput.value = edits.fov ?? (maps.fov_source === "exif" ? maps.fov.toFixed(1) : "");
  fovInput.placeholder = maps.fov?.toFixed(1) ?? "";
  const isAssumed = maps.fov_source === "assumed";
  const assumption = isAssumed && maps.fov ? ` The model assumes ${maps.fov.toFixed(1)}.` : "";
  queryElement("#fov-source").textContent = FOV_NOTES[maps.fov_source] + assumption;
  queryElement("#along-ray").checked = edits.along_ray;
  queryElement("#no-cloud").hidden = !isAssumed;
  const archiveBytes = maps.files.reduce((sum, [, , byteCount]) => sum + byteCount, 0);
  queryElement("#downloads").replaceChildren(
    ...[["all.zip", "all of the files below", archiveBytes], ...maps.files].map(([suffix, description, byteCount]) => {
      const item = createElement("li", description + (byteCount >= 1e6 ? ` (about ${formatBytes(byteCount)})` : ""));
      // `detail` counts consecutive clicks. A small file is complete before the second click of a double click.
      const onclick = ({ detail }) => detail < 2 && onDownload(suffix);
      item.prepend(createElement("button", suffix, { type: "button", id: `download-${suffix}`, onclick }));
      item.append(createElement("progress", "", { ariaLabel: `Download of ${suffix}` }), createElement("span"));
      item.dataset.suffix = suffix;
      return item;
    }),
  );
  showDownloads(photoEntry);
}

export function showDownloads({ downloads }) {
  for (const item of queryElements("#downloads li")) {
    const { isRunning = false, receivedBytes, totalBytes, errorMessage } = downloads.get(item.dataset.suffix) ?? {};
    const [button, progress, status] = item.children;
    button.ariaDisabled = String(isRunning); // `disabled` would remove its focus
    progress.hidden = !isRunning;
    if (totalBytes) progress.value = receivedBytes / totalBytes;
    else progress.removeAttribute("value");
    const progressText = totalBytes ? `${formatBytes(receivedBytes)} of ${formatBytes(totalBytes)}` : "Preparing…";
    status.textContent = isRunning ? progressText : errorMessage;
    status.className = errorMessage ? "alert" : "";
  }
}

function showPoints(photoEntry, onRemove) {
  const { maps, edits } = photoEntry;
  for (const marks of queryElements(".view > div")) {
    marks.replaceChildren(
      ...edits.points.map((point, index) => {
        const [text, className] = maps.rejected[index] ? [`✕ ${index + 1}`, "mark rejected"] : [index + 1, "mark"];
        return positionNode(createElement("b", text, { className }), photoEntry, point);
      }),
    );
  }
  queryElement("#no-points").hidden = edits.points.length > 0;
  queryElement("#points").replaceChildren(
    ...edits.points.map((point, index) => {
      const depth = index in maps.metres ? `${formatNumber(maps.metres[index])} m` : `${point.distance} (not used)`;
      const item = createElement("li", `${depth} at x ${point.x}, y ${point.y}`);
      if (maps.rejected[index]) {
        item.className = "rejected";
        const predicted = maps.predicted[index];
        const reason =
          predicted === null
            ? "its pixel shows no scene"
            : `it does not fit the photo and the other points, which suggest ${formatNumber(predicted)} m`;
        item.append(`. Rejected: ${reason}.`);
      }
      const button = createElement("button", "Remove", { type: "button", onclick: () => onRemove(point) });
      Object.assign(button, { id: `remove-${index}`, ariaLabel: `Remove point ${index + 1}` });
      item.prepend(button);
      return item;
    }),
  );
  const rejected = maps.rejected.filter(Boolean).length;
  const [before, after] = maps.typical_sigma.map(formatPercent);
  const parts = maps.metres.length
    ? [
        `${formatCount(maps.metres.length - rejected, "point")} used${rejected ? `, ${rejected} rejected` : ""}.`,
        maps.calibrated ? `Typical sigma: ${after} of the depth, from ${before} without points.` : "",
      ]
    : [maps.calibrated ? `Typical sigma: ${before} of the depth.` : "Sigma is not calibrated."];
  showPointStatus([...parts, maps.warning ?? ""].join(" ").trim(), Boolean(maps.warning));
}

export function showPointStatus(text, isError = false) {
  queryElement("#effect").textContent = text;
  queryElement("#effect").classList.toggle("alert", isError);
}

// `exactValues` are those of the full-resolution maps at `pointer`, or null while they are not known.
export function showPointer(photoEntry, pointer, isPinned, exactValues) {
  const { photo, maps } = photoEntry;
  const getValue = (name) =>
    exactValues && name in exactValues ? (exactValues[name] ?? NaN) : getValueAt(photoEntry, name, pointer);
  const prefix = exactValues || hasFullResolutionValues(photoEntry) ? "" : "≈ ";
  const unit = maps.relative ? "" : " m";
  const member = photo.members[getValue("winner")];
  const shapeText = maps.values.shape ? ` (shape ${formatNumber(getValue("shape"))})` : "";
  const texts = {
    "#read-depth": `${maps.relative ? "Relative depth" : "Depth"} ${prefix}${formatNumber(getValue("depth"))}${unit}`,
    "#read-sigma": `Sigma ${prefix}${formatNumber(getValue("sigma"))}${unit}${shapeText}`,
    "#read-interval": maps.values.low
      ? `${formatPercent(maps.probability)} sure: ${prefix}${formatNumber(getValue("low"))} to ${formatNumber(getValue("high"))} m`
      : "",
    "#read-member":
      photo.members.length < 2
        ? ""
        : member
          ? `Most trusted: ${member.name} (${formatPercent(getValue("weight"))})`
          : "All members weigh the same",
    "#spot": isPinned ? `At ${pointer.x}, ${pointer.y}:` : "Pin a spot first",
  };
  if (Number.isNaN(getValue("depth"))) {
    Object.assign(texts, { "#read-depth": "No scene here", "#read-sigma": "", "#read-interval": "", "#read-member": "" });
  }
  for (const [selector, text] of Object.entries(texts)) queryElement(selector).textContent = text;
  for (const control of queryElement("#measure").elements) control.disabled = !isPinned;
  queryElement("#panels").classList.toggle("pinned", isPinned);
  for (const ring of queryElements(".pointer")) positionNode(ring, photoEntry, pointer);
}
