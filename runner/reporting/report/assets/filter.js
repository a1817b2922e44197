// The filter's words. A comparison is with what a cell shows, and one that is not understood is thrown as a sentence.
const UNITS = {
  time: { us: 1e-6, ms: 1e-3, s: 1, min: 60, h: 3600 },
  memory: { b: 2 ** -30, kib: 2 ** -20, mib: 2 ** -10, gib: 1, tib: 2 ** 10, mb: 1e6 / 2 ** 30, gb: 1e9 / 2 ** 30 },
  share: { "%": 1 },
};
const COUNTS = { "": 1, k: 1e3, m: 1e6, b: 1e9, t: 1e12 };
const SIGNS = {
  "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b,
  "=": (a, b) => a === b, "==": (a, b) => a === b, "!=": (a, b) => a !== b,
};
const WORD = /([^\s<>=!]+)\s*([<>=!]+)\s*([-+]?[\d.,]+\s+(?:[um]?s|min|[kmgt]i?b|%)(?!\S)|\S*)|\S+/g;

// A figure in the first unit of its kind, or null for what is no figure.
function quantityOf(text) {
  const [, digits, gap, unit] = text.toLowerCase().match(/^([-+]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?(?:e[-+]?\d+)?)( *)([a-z%]*)$/) ?? [];
  if (!/\d/.test(digits ?? "")) return null;
  const number = Number(digits.replaceAll(",", ""));
  const rounded = (scale) => Number((number * scale).toPrecision(12));
  if (!gap && Object.hasOwn(COUNTS, unit)) return { kind: "count", unit, value: rounded(COUNTS[unit]) };
  const kind = Object.keys(UNITS).find((name) => Object.hasOwn(UNITS[name], unit));
  return kind ? { kind, unit, value: rounded(UNITS[kind][unit]) } : null;
}

// Each row's text under a heading, or under a key that has no column.
function cellsOf(key) {
  const nameOf = (column) => column.title.toLowerCase().replace(/ \(.*\)$/, "").replaceAll(" ", "_");
  const names = [key, key.replace(/_per_s(_per_gpu)?$/, (_, each) => (each ? "/s_a_gpu" : "/s")), key.replace(/_(s|gib)$/, "")];
  const exact = report.columns.find((one) => names.includes(nameOf(one)));
  if (!exact && Object.hasOwn(report.settings, key)) {
    const setting = report.settings[key];
    return { title: key, texts: Array.isArray(setting) ? setting : report.details.map(() => setting) };
  }
  // One word of a title will do, as `memory` does for "peak memory (device)".
  const column = exact ?? report.columns.find((one) => one.numeric && nameOf(one).split("_").includes(key));
  if (!column) throw `There is no column or key "${key}". Write a heading with _ for its spaces.`;
  return column;
}

function comparison(key, sign, wanted) {
  if (!Object.hasOwn(SIGNS, sign)) throw `"${sign}" is not understood. Use =, !=, <, <=, > or >=.`;
  if (!wanted) throw `"${key}${sign}" needs a value.`;
  const { title, texts } = cellsOf(key);
  const cells = texts.map((text) => quantityOf(text.replace(/=$/, "")));
  const units = [...new Map(cells.filter(Boolean).map((cell) => [cell.kind === "count" ? "" : cell.unit, cell.kind]))];
  let asked = quantityOf(wanted);
  if (!asked || !units.length) {
    if (/[<>]/.test(sign)) throw units.length ? `"${wanted}" is not a number.` : `${title} is not a column of numbers.`;
    if (!asked && cells.every((cell, row) => cell || !texts[row])) throw `"${wanted}" is not a number.`;
    return { test: (row) => SIGNS[sign](texts[row].toLowerCase(), wanted) };
  }
  const shown = texts[cells.findIndex(Boolean)].replace(/^[^a-z%]*/i, "");
  let reading = "";
  if (asked.kind === "count" && units[0][1] !== "count") {
    if (units.length > 1 || asked.unit) throw `Give ${title} a unit, as in ${key}${sign}${parseFloat(wanted)}${shown}.`;
    [asked, reading] = [quantityOf(`${wanted} ${units[0][0]}`), `${title} ${sign} ${wanted} ${shown}`];
  }
  if (asked.kind !== units[0][1]) throw `${title} is not measured in ${asked.unit}.`;
  // As among the overrides, 8k tokens are 8,192.
  if (/_len$/.test(key) && /^[km]$/.test(asked.unit)) asked.value *= 1.024 ** (asked.unit === "k" ? 1 : 2);
  return { reading, test: (row) => cells[row] !== null && SIGNS[sign](cells[row].value, asked.value) };
}

function anywhere(word) {
  if (/[<>=]/.test(word)) throw `"${word}" is not understood. Write a heading, a sign and a value, as in tp>2.`;
  const holds = (text) => text.toLowerCase().includes(word);
  return { test: (row) => holds(report.details[row].name) || report.columns.some((one) => holds(one.texts[row])) };
}

function testsOf(text) {
  const words = [...text.toLowerCase().matchAll(WORD)];
  return words.map(([word, key, sign, wanted]) => (key ? comparison(key, sign, wanted) : anywhere(word)));
}

