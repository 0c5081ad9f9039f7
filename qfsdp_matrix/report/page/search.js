// The search and the filters, which every view applies to cells in the same way.
const asked = (key) => place.query.get(key) || "";
const question = () => (place.question ??= understand(asked("q")));
const textOf = (result) => (result.text ??=
  `${result.status} ${result.message ?? ""} ${noteOf(result)?.cause ?? ""} ${result.metrics?.missing ?? ""}`.toLowerCase());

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

// A cell fits by its id, by the error that it gave, or by what the words mean.
function searcher(run = currentRun()) {
  const typed = asked("q").trim().replace(/^#/, "");
  if (!typed) return () => true;
  if (typed.includes("/") && CELLS.some((cell) => cell.id.startsWith(typed))) return (cell) => cell.id.startsWith(typed);
  const signatures = pasted().findings.get(run).map((finding) => finding.signature);
  if (signatures.length) return (cell) => signatures.includes(outcome(cell, run).finding);
  const { recipes, aside, values, ofKind } = question();
  if (ofKind("untested").length) return () => false;
  // Beside a format, a word that no message has is taken for a model's name.
  const isSaid = (word) => !ofKind("format").length || DATA.outcomes.some((result) => textOf(result).includes(word));
  const needed = aside.map((word) => word.toLowerCase()).filter(isSaid);
  const [names, scenarios] = [new Set(recipes), values("scenario")];
  const exact = ["fsdp", "order", "check"].map((kind) => [kind, values(kind)]).filter(([, own]) => own.length);
  return (cell) => names.has(cell.name) && exact.every(([kind, own]) => own.includes(cell[kind]))
    && scenarios.every((name) => cell.scenario?.split("+").includes(name))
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
  const run = [currentRun(), ...DATA.runs].find((each) => findings.get(each).length);
  if (!errors.length && !run) return null;
  const card = (finding) => {
    const notes = distinct(cellsOf(finding), (cell) => noteOf(outcome(cell, run))).filter(Boolean);
    return h("article", { class: "card" }, h("h2", null, h("a", { href: address(`finding/${finding.signature}`, { run: run.key }) }, finding.title)),
      notes.map((note) => h("p", null, `${note.cause} ${note.advice}`)), run !== currentRun() && soft(`Seen on ${run.stack}.`));
  };
  return h("section", { id: "pasted" },
    errors.map((error) => h("article", { class: "card" }, h("h2", null, error.doing), h("p", null, error.cause), h("p", null, error.advice))),
    run && paged(findings.get(run), card, "div", 5),
    soft("Only the message was compared. ", h("code", null, "qfsdp-matrix explain --error FILE"), " compares the frames too."));
}
