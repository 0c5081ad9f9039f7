// The embedded results, and the address bar, which holds all of the page's state.
const DATA = JSON.parse(document.getElementById("data").textContent);
const WORST_FIRST = DATA.statuses;

const CELLS = DATA.cells.map(([caseIndex, check], index) => {
  const axes = DATA.cases[caseIndex];
  return { ...axes, id: `${axes.case}/${check}`, index, caseIndex, check };
});
const BY_ID = new Map(CELLS.map((cell) => [cell.id, cell]));

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

const distinct = (items, key) => [...new Set(items.map(key))];
const severity = (status) => WORST_FIRST.indexOf(status);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const place = { path: "", query: new URLSearchParams() };

function readAddress() {
  const [path, query] = location.hash.slice(1).split("?");
  try {
    place.path = decodeURIComponent(path);
  } catch {
    place.path = path;
  }
  place.query = new URLSearchParams(query);
}

// A link keeps the chosen run, and nothing else.
function address(path, changes = {}) {
  const all = Object.entries({ run: place.query.get("run"), ...changes });
  const query = new URLSearchParams(all.filter(([, value]) => value)).toString();
  return `#${encodeURI(path)}${query && "?" + query}`;
}

const currentRun = () => DATA.runs[place.query.get("run")] ?? DATA.runs[0];
const outcome = (cell, run = currentRun()) => DATA.outcomes[run.cells[cell.index]];
const isPlain = (scenario) => scenario === currentRun().roles.scenario;
const partlyQuantized = (cells) => distinct(cells, (cell) => currentRun().partly[cell.caseIndex]).filter(Boolean);
const ranCells = () => CELLS.filter((cell) => outcome(cell));
const worst = (cells) => WORST_FIRST.find((status) => cells.some((cell) => outcome(cell).status === status));
const noteOf = (result) => DATA.texts[result.note];
const headline = (result) => noteOf(result)?.cause ?? result.cause ?? (result.message ?? "").split("\n")[0];

function searchMatches(text) {
  const haystack = text.toLowerCase();
  return (place.query.get("q") ?? "").toLowerCase().split(/\s+/).every((word) => haystack.includes(word));
}
