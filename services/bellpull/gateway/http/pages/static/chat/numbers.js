// Reads a number as people type it: 0,7 and 1 000 as well as 0.7 and 1000.

// Arabic and Persian keyboards have digits of their own.
const ZEROS = [0x660, 0x6f0];
const GROUPED = /^[1-9]\d{0,2}([ ,.'’_٬])\d{3}(\1\d{3})*$/;
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

/** @param {string} digit */
function latin(digit) {
  const code = digit.charCodeAt(0);
  return String(code - (ZEROS.findLast((zero) => zero <= code) ?? 0));
}

/**
 * NaN if it is none. In a whole number, a comma or a point before three digits groups thousands.
 * @param {string} typed
 * @param {boolean} isWhole
 */
export function parseNumber(typed, isWhole) {
  const text = typed
    .normalize("NFKC")
    .trim()
    .replace(/[٠-٩۰-۹]/g, latin)
    .replace(/^[−–]/, "-");
  if (isWhole && GROUPED.test(text)) return Number(text.replace(/\D/g, ""));
  const decimal = text.replace(/[,٫。]/, ".");
  const value = DECIMAL.test(decimal) ? Number(decimal) : Number.NaN;
  return isWhole && !Number.isInteger(value) ? Number.NaN : value;
}
