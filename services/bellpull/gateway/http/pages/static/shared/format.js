// Numbers and errors as people read them.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

/** @param {number} value */
export function number(value) {
  return (value < 100 ? tenths : whole).format(value);
}

/**
 * @param {number} part
 * @param {number} total
 */
export function percent(part, total) {
  return total > 0 ? `${Math.round((100 * part) / total)}%` : "–";
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${number(ms)} ms`;
  return ms < 120_000 ? `${number(ms / 1000)} s` : `${number(Math.round(ms / 60_000))} min`;
}

/** @param {unknown} error */
export function reason(error) {
  const text = error instanceof Error ? error.message : String(error);
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
}

const dateAndTime = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "medium",
});

/** @param {string | number} time An ISO timestamp, or milliseconds since 1970. */
export function moment(time) {
  return dateAndTime.format(new Date(time));
}
