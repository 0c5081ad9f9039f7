// The search and the filters, which every view applies to cells in the same way.
const asked = (key) => place.query.get(key) || "";
const question = () => (place.question ??= understand(asked("q")));
const textOf = (result) => (result.text ??=
  `${result.status} ${result.message ?? ""} ${noteOf(result)?.cause ?? ""} ${result.metrics?.missing ?? ""}`.toLowerCase());
const SHORTEST_LITERAL = 12;

// The outcomes whose message holds the very text that was typed, unless that is one of our words.
function literal() {
  const text = asked("q").trim().toLowerCase();
  const isText = text.length >= SHORTEST_LITERAL && !SPELLINGS.has(text.replace(/[^\p{L}\p{N}]/gu, ""));
  return (place.literal ??= new Set(isText ? DATA.outcomes.filter((result) => result.message?.toLowerCase().includes(text)) : []));
}

// A pasted message fits whatever its rank prefix, sizes, dtypes and names are.
function pasted() {
  const text = asked("q").slice(0, 4000).replace(/\s+/g, "");
  const starts = [text, text.replace(/^.*?(Error|Exception):/, "")];
  const fits = (pattern) => starts.some((start) => new RegExp(pattern).test(start));
  const findings = (run) => run.findings.filter((finding) => DATA.texts[finding.patterns].some(fits));
  return (place.pasted ??= {
    errors: DATA.errors.filter((error) => fits(error.pattern)),
    findings: new Map(DATA.runs.map((run) => [run, text ? findings(run) : []])),
  });
}

// A cell fits by its id, by the text of its message, by an error like its own, or by every word.
function searcher(run = currentRun()) {
  const typed = asked("q").trim().replace(/^#/, "");
  if (!typed) return () => true;
  if (typed.includes("/") && CELLS.some((cell) => cell.id.startsWith(typed))) return (cell) => cell.id.startsWith(typed);
  if (literal().size) return (cell) => literal().has(outcome(cell, run));
  const signatures = pasted().findings.get(run).map((finding) => finding.signature);
  if (signatures.length) return (cell) => signatures.includes(outcome(cell, run).finding);
  const { words, unknown } = question();
  if (!(words.length + unknown.length) || ofKind(words, "untested").length) return () => false;
  const recipes = new Set(fittingRecipes(words, distinct(CASES, (each) => each.name)));
  const [fsdp, ways, options, checks, statuses] = ["fsdp", "way", "option", "check", "status"].map((kind) => valuesOf(words, kind));
  const among = (values, value) => !values.length || values.includes(value);
  const needed = unknown.map((word) => word.toLowerCase());
  return (cell) => recipes.has(cell.name) && among(fsdp, cell.fsdp) && among(ways, cell.way) && among(checks, cell.check)
    && among(statuses, outcome(cell, run).status) && options.every((name) => cell.options.includes(name))
    && needed.every((word) => cell.id.toLowerCase().includes(word) || textOf(outcome(cell, run)).includes(word));
}

function filtered(cells) {
  const fits = searcher();
  const [backend, status] = [asked("backend"), asked("status")];
  return cells.filter((cell) => (!backend || cell.backend === backend) && (!status || outcome(cell).status === status) && fits(cell));
}

// What a pasted error may be, from the first run that has it.
function pastedError() {
  const { errors, findings } = pasted();
  const quoted = (each) => each.findings.filter((finding) => cellsOf(finding).some((cell) => literal().has(outcome(cell, each))));
  const fitting = (each) => (literal().size ? quoted(each) : findings.get(each));
  const run = [currentRun(), ...DATA.runs].find((each) => fitting(each).length);
  if (!errors.length && !run) return null;
  const card = (finding) => {
    const note = noteOf(outcome(CELLS[finding.example], run));
    return h("article", { class: "card" }, h("h2", null, h("a", { href: address(`finding/${finding.signature}`, { run: run.key }) }, finding.title)),
      note && h("p", null, `${note.cause} ${note.advice}`), run !== currentRun() && soft(`Seen on ${run.stack}.`));
  };
  return h("section", { id: "pasted" },
    errors.map((error) => h("article", { class: "card" }, h("h2", null, error.doing), h("p", null, error.cause), h("p", null, error.advice))),
    run && paged(fitting(run), card, "div", 5),
    soft("Only the message was compared. ", h("code", null, "qfsdp-matrix explain --error FILE"), " compares the frames too."));
}
