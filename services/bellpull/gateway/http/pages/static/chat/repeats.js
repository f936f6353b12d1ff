// A double click or a held key acts once. The first press often puts another control where it was,
// as Stop takes the place of Send, so no button can guard itself.

/** @param {MouseEvent} event */
function dropSecondClick(event) {
  const control = event.target instanceof Element && event.target.closest("button, a, #shade");
  if (event.detail < 2 || !control || control.hasAttribute("data-repeats")) return;
  event.preventDefault();
  event.stopPropagation();
}

/** @param {KeyboardEvent} event */
function dropHeldKey(event) {
  const { key, repeat, target } = event;
  // A text area decides for itself whether Enter breaks the line.
  const acts = key === "Escape" || (key === "Enter" && !(target instanceof HTMLTextAreaElement));
  if (!repeat || !acts) return;
  event.preventDefault();
  event.stopPropagation();
}

export function ignoreRepeats() {
  document.addEventListener("mousedown", dropSecondClick, true); // it would move the focus
  document.addEventListener("click", dropSecondClick, true);
  document.addEventListener("keydown", dropHeldKey, true);
}
