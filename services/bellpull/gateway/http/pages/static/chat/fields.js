// What the text fields of the composer and the editor have in common.

export const hasKeyboard = matchMedia("not all and (pointer: coarse)");

/**
 * On a phone Enter breaks the line, as there is no Shift+Enter.
 * @param {HTMLTextAreaElement} field
 */
export function submitsOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    // Safari ends a composition before the Enter that confirms it, and marks that key 229.
    if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
    if (event.ctrlKey || event.metaKey || (!event.shiftKey && hasKeyboard.matches)) {
      event.preventDefault();
      field.form?.requestSubmit();
    }
  });
}

/**
 * Returns the function to call after setting its value.
 * @param {HTMLTextAreaElement} field
 */
export function growWithText(field) {
  const fit = () => {
    field.style.height = "auto";
    field.style.height = `${field.scrollHeight + field.offsetHeight - field.clientHeight}px`;
  };
  field.addEventListener("input", fit);
  return fit;
}
