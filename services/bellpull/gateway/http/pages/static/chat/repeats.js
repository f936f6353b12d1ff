// A double click or a held key acts once. The first press often puts another control where it was,
// as Stop takes the place of Send, so no button can guard itself.

// Clicks that go on for longer are each meant.
const BURST_MS = 500;
let actedAt = 0;

/** @param {MouseEvent} event */
function dropSecondClick(event) {
  const { detail: count, target, timeStamp } = event;
  const control = target instanceof Element && target.closest("button, a, #shade");
  const isRepeat = count === 2 || (count > 2 && timeStamp - actedAt < BURST_MS);
  if (!isRepeat && event.type === "click") actedAt = timeStamp;
  if (!isRepeat || !control || control.hasAttribute("data-repeats")) return;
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
