// The embedded results, and the address bar, which holds all of the page's state.
const DATA = JSON.parse(document.getElementById("data").textContent);
const WORST_FIRST = DATA.statuses;

const CASES = DATA.cases.map(([backend, recipe, fsdp, order, scenario, ranks, way, options]) => {
  const name = `${backend}/${recipe}`;
  const setup = fsdp && `${name}/${fsdp}/${order}`;
  return { backend, recipe, fsdp, order, scenario, ranks, way, options, name, setup, case: setup ? `${setup}/${scenario}/w${ranks}` : `${name}/op` };
});
const CELLS = DATA.cells.map(([caseIndex, check], index) =>
  Object.assign(Object.create(CASES[caseIndex]), { id: `${CASES[caseIndex].case}/${check}`, index, check }));
const BY_ID = new Map(CELLS.map((cell) => [cell.id, cell]));

const distinct = (items, key) => [...new Set(items.map(key))];
const severity = (status) => WORST_FIRST.indexOf(status);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const some = (names, most = 3) => names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");

const percent = (value) => `${Number((100 * value).toPrecision(2))}%`;
const scenarioName = (name) => DATA.scenarios[name] ?? name;

const place = { path: "", query: new URLSearchParams() };

function readAddress() {
  const [path, ...query] = location.hash.slice(1).split("?");
  try {
    place.path = decodeURIComponent(path);
  } catch {
    place.path = path;
  }
  place.query = new URLSearchParams(query.join("?"));
  place.run = place.question = place.pasted = place.literal = undefined;
}

// A link keeps the run, and nothing else. It always names the run, since others may join the page.
function address(path, changes = {}) {
  const all = Object.entries({ run: currentRun().key, ...changes });
  const query = new URLSearchParams(all.filter(([, value]) => value)).toString();
  return `#${encodeURI(path)}${query && "?" + query}`;
}
const changed = (changes) => address(place.path, { ...Object.fromEntries(place.query), ...changes });

const runNamed = (key) => DATA.runs.find((run) => run.key === key);
const currentRun = () => (place.run ??= runNamed(place.query.get("run")) ?? DATA.runs[0]);
const outcome = (cell, run = currentRun()) => DATA.outcomes[run.cells[cell.index]];
const isPlain = (scenario) => scenario === currentRun().roles.scenario;
const ranCells = () => (currentRun().ran ??= CELLS.filter((cell) => outcome(cell)));
const noteOf = (result) => DATA.texts[result.note];
const caveatsOf = (result) => DATA.texts[result.caveats] ?? [];
const headline = (result) => noteOf(result)?.cause ?? result.cause ?? (result.message ?? "").split("\n")[0];
const findingOf = (result, run = currentRun()) => run.findings.find((finding) => finding.signature === result.finding);

function code(index) {
  return DATA.texts[index]?.split(" ").flatMap((run) => {
    const [first, last = first] = run.split("-").map(Number);
    return DATA.lines.slice(first, last + 1);
  }).join("\n");
}
