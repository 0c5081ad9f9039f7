// One cell, one finding, and the list of findings.
const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const rerun = (cell) => `qfsdp-matrix run ${shellWord(cell.id)} ${currentRun().flags[cell.backend]}`;
const figure = (value) => (typeof value === "number" ? (Number.isInteger(value) ? value.toLocaleString("en") : value.toPrecision(2)) : String(value));

function bugReport(cell, result) {
  const run = currentRun();
  const fenced = (text) => {
    const fence = "`".repeat(Math.max(2, ...(text.match(/`+/g) ?? []).map((ticks) => ticks.length)) + 1);
    return `${fence}\n${text}\n${fence}`;
  };
  const processor = [run.environment.cpu, ...(run.environment.cpu_features ?? [])].filter(Boolean).join(" ");
  return [
    `### ${cell.id}: ${result.status}`, noteOf(result)?.cause,
    `Stage: ${result.stage ?? "none"}. Rank: ${result.rank ?? "none"}.`, fenced(result.message ?? ""),
    "To reproduce, with qfsdp-matrix installed:", fenced(rerun(cell)),
    `Environment: ${run.stack}; Python ${run.environment.python}; ${run.environment.collectives}; ${processor}`,
    DATA.texts[result.traceback] && fenced(DATA.texts[result.traceback]),
  ].filter(Boolean).join("\n\n");
}

function advice(result) {
  const note = noteOf(result);
  return [
    note?.advice && h("p", null, h("strong", null, "Instead: "), note.advice),
    note?.upstream && h("p", null, "Upstream thread: ", h("a", { href: note.upstream }, note.upstream)),
  ];
}

function cellView(cell) {
  const result = outcome(cell);
  const title = [h("p", { class: "soft" }, cell.setup ? link(cell.setup, "← All scenarios of this set-up") : link("ops", "← Op coverage")),
    h("h1", null, cell.id)];
  if (!result) return [title, h("p", null, "This run does not have this cell."), acrossRuns(cell)];
  const { error, ...metrics } = result.metrics ?? {};
  const red = !["pass", "untested"].includes(result.status);
  const facts = [
    ["Stage", result.stage], ["Rank", result.rank], ["Innermost frame", result.frame],
    ["Without FSDP", result.alone],
    ["Relative error", error === null ? "not finite" : error], ["Tolerance", result.tolerance],
    ...Object.entries(metrics).map(([name, value]) => [name.replaceAll("_", " "), Array.isArray(value) ? value.join(", ") || "none" : value]),
  ].filter(([, value]) => value !== undefined);
  const nearest = CELLS[currentRun().nearest[cell.index]];
  const stack = DATA.texts[result.traceback];
  return [
    title,
    h("div", { class: `card ${result.status === "wrong" ? "silent" : ""}` },
      h("p", { class: "lead" }, badge(result.status), " ", headline(result) || STATUSES[result.status][2]),
      result.message && result.message !== headline(result) && h("pre", null, result.message), advice(result),
      result.status === "pass" && partlyQuantized([cell]).map((text) => h("p", { class: "alarm" }, `But ${text}.`)),
      result.status !== "pass" && h("p", null, h("strong", null, "Nearest set-up that passed: "), nearest ? link(nearest.id) : "none in this run"),
      result.finding && h("p", null, link(`finding/${result.finding}`, "Every cell with this cause"))),
    facts.length > 0 && h("dl", null, facts.map(([name, value]) => [h("dt", null, name[0].toUpperCase() + name.slice(1)), h("dd", null, figure(value))])),
    h("h2", null, "Run it again"), h("pre", null, rerun(cell)),
    red && copyButton("Copy a bug report", bugReport(cell, result)),
    acrossRuns(cell), stack && [h("h2", null, "Traceback"), h("pre", null, stack)],
  ];
}

const findings = () => currentRun().findings.map((own) => own.map((index) => CELLS[index]));

function findingCard(cells) {
  const result = outcome(cells[0]);
  const recipes = distinct(cells, (cell) => cell.recipe).join(", ");
  return h("article", { class: `card ${result.status === "wrong" ? "silent" : ""}` },
    h("h2", null, badge(result.status), " ", link(`finding/${result.finding}`, headline(result).slice(0, 260) || result.status)),
    soft(`${cells[0].backend}: ${recipes}. ${plural(cells.length, "cell")}, such as `, link(cells[0].id), "."));
}

function findingsView() {
  const cells = ranCells();
  const status = place.query.get("status"), backend = place.query.get("backend");
  const found = findings().filter((own) => {
    const result = outcome(own[0]);
    return (!status || result.status === status) && (!backend || own[0].backend === backend)
      && searchMatches(`${headline(result)} ${result.message} ${own.map((cell) => cell.id).join(" ")}`);
  });
  return [
    h("h1", null, "Findings"), soft("A finding is one cause, with every cell that it turns red. Silent faults come first."),
    h("div", { class: "filters" }, searchBox("part of an error message"),
      choice("Backend", "backend", anyOf(distinct(cells, (cell) => cell.backend))), choice("Status", "status", anyOf(WORST_FIRST.slice(0, -1)))),
    h("p", { role: "status" }, plural(found.length, "finding")), paged(found, findingCard),
  ];
}

function findingView(signature) {
  const cells = findings().find((own) => outcome(own[0]).finding === signature);
  if (!cells) return [h("h1", null, "Finding"), h("p", null, "This run has no such finding. ", link("findings", "See all findings"), ".")];
  const result = outcome(cells[0]);
  return [
    h("h1", null, `A finding in ${cells[0].backend}`), h("p", { class: "lead" }, badge(result.status), " ", headline(result)),
    h("pre", null, result.message), advice(result),
    soft(`Signature ${signature}. Stage: ${result.stage ?? "none"}. Innermost frame: ${result.frame ?? "none"}.`),
    cellList(cells),
  ];
}

const cellList = (cells) => [h("h2", null, plural(cells.length, "cell")),
  paged(cells, (cell) => h("li", null, badge(outcome(cell).status), " ", link(cell.id)), "ul")];
