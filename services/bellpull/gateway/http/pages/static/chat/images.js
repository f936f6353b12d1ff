// Turns a picture into a data URL of a size that suits a model, the request limit and the store.

import { element } from "../shared/dom.js";

const MOST_FILE_BYTES = 50 << 20;
const MOST_PNG_CHARACTERS = 600_000; // a screenshot within this stays sharp
const LONGEST_SIDE = 2048;
const JPEG_QUALITY = 0.85;

/** @param {File} file */
export async function readImage(file) {
  if (file.size > MOST_FILE_BYTES) {
    throw new Error(`"${file.name}" is over the limit of ${MOST_FILE_BYTES >> 20} MiB; shrink it`);
  }
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`"${file.name}" is no image that this browser reads; use PNG, JPEG or WebP`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = element("canvas");
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.fillStyle = "white"; // JPEG would turn what is transparent black
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  const exact = file.type === "image/png" && canvas.toDataURL("image/png");
  return exact && exact.length <= MOST_PNG_CHARACTERS
    ? exact
    : canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}
