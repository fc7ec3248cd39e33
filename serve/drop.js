// Collects photo files from the file input and from paste and drop events.

export const MAX_PHOTO_COUNT = 200;
const PHOTO_NAME_PATTERN = /\.(jpe?g|jfif|png|tiff?|webp|bmp|gif|p[pg]m|avif|hei[cf])$/i;
const NO_FILE_MESSAGE = "A link or a text cannot be opened here. Save the photo first, and then drop the file.";

async function collectFiles(entry, files, inDirectory) {
  if (files.length > MAX_PHOTO_COUNT || (inDirectory && entry.name.startsWith("."))) return;
  if (entry.isFile && (!inDirectory || PHOTO_NAME_PATTERN.test(entry.name))) {
    files.push(await new Promise((resolve, reject) => entry.file(resolve, reject)));
  } else if (entry.isDirectory) {
    const reader = entry.createReader();
    const children = [];
    // readEntries returns batches, and an empty batch marks the end.
    for (let batch; (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) {
      children.push(...batch);
    }
    children.sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
    for (const child of children) await collectFiles(child, files, true);
  }
}

async function getTransferredFiles(transfer) {
  // The browser empties `transfer` at the first await.
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const sources = items.map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
  if (!sources.length) throw new Error(NO_FILE_MESSAGE);
  const files = [];
  for (const source of sources) {
    if (source instanceof File) files.push(source);
    else await collectFiles(source, files, false);
  }
  if (!files.length) throw new Error("That directory holds no photos.");
  return files;
}

export function listenForPhotos(input, onFiles, onError) {
  const handleTransfer = (transfer) => getTransferredFiles(transfer).then(onFiles, (error) => onError(error.message));
  input.addEventListener("change", () => {
    const files = [...input.files];
    input.value = ""; // otherwise selecting the same file again fires no change event
    if (files.length) onFiles(files);
  });
  document.addEventListener("paste", (event) => {
    const isTyping = event.target.matches?.("input[type=text], input[type=number]");
    if (event.clipboardData.files.length || !isTyping) handleTransfer(event.clipboardData);
  });
  document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    document.body.classList.add("dragging");
  });
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging");
    handleTransfer(event.dataTransfer);
  });
}
