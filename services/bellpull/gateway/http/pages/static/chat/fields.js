// What the text fields of the composer and the editor have in common.

const hasKeyboard = matchMedia("not all and (pointer: coarse)");

/**
 * Not on a phone, where the keyboard would cover the reply.
 * @param {HTMLTextAreaElement} field
 */
export function focusField(field) {
  if (hasKeyboard.matches) field.focus();
}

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
      if (!event.repeat) field.form?.requestSubmit();
    }
  });
}

/**
 * Returns the function that sets its text.
 * @param {HTMLTextAreaElement} field
 */
export function growWithText(field) {
  const fit = () => {
    field.style.height = "auto";
    field.style.height = `${field.scrollHeight + field.offsetHeight - field.clientHeight}px`;
  };
  field.addEventListener("input", fit);
  // Text wraps anew when the width changes, and an editor has none until it is on the page.
  let width = 0;
  new ResizeObserver(([{ borderBoxSize }]) => {
    if (borderBoxSize[0].inlineSize !== width) requestAnimationFrame(fit);
    width = borderBoxSize[0].inlineSize;
  }).observe(field);
  return (/** @type {string} */ text) => {
    if (field.value === text) return;
    field.value = text;
    fit();
  };
}
