// One cell, and the bug report for it.
const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const rerun = (cell) => `qfsdp-matrix run ${shellWord(cell.id)} ${currentRun().flags[cell.backend]}`;
const figure = (value) => (typeof value === "number" ? (Number.isInteger(value) ? value.toLocaleString("en") : value.toPrecision(2)) : String(value));

function fenced(text, language = "") {
  const fence = "`".repeat(Math.max(2, ...(text.match(/`+/g) ?? []).map((ticks) => ticks.length)) + 1);
  return `${fence}${language}\n${text.trimEnd()}\n${fence}`;
}

// The finding's script runs its simplest cell, which has the same cause.
function bugReport(finding, cell) {
  const run = currentRun();
  const scripted = CELLS[finding.example];
  const which = scripted === cell ? "" : ` It shows the same fault in ${scripted.id}.`;
  const result = outcome(cell);
  const processor = [run.environment.cpu, ...(run.environment.cpu_features ?? [])].filter(Boolean).join(" ");
  return [
    `### ${cell.id}: ${result.status}`, noteOf(result)?.cause,
    `**Versions:** ${[run.stack, run.environment.python && `Python ${run.environment.python}`, run.environment.collectives, processor].filter(Boolean).join("; ")}`,
    `**Expected:** ${cell.setup ? `the sharded model gives what the unsharded one does, in the check \`${cell.check}\`` : `\`${cell.check}\` keeps the weight's type, and gives what it does on the dequantized weight`}.`,
    `**Actual:** ${result.status}, at the stage ${result.stage ?? "none"}, on rank ${result.rank ?? "none"}.`, fenced(result.message ?? ""),
    ...(finding.script === null ? []
      : [`To reproduce, save this and run it with \`python\`. It starts its own ranks, and exits 1 while the fault is there.${which}`, fenced(code(finding.script), "python")]),
    "To run this very cell, in a checkout of qfsdp-matrix and with the versions above:", fenced(`pip install .\n${rerun(cell)}`),
    DATA.texts[result.traceback] && fenced(DATA.texts[result.traceback]),
  ].filter(Boolean).join("\n\n");
}

function reporting(finding, cell) {
  return !["untested", "pass"].includes(outcome(cell).status) && [
    copyButton("Copy a bug report", () => bugReport(finding, cell)),
    finding.script !== null && codeBlock(`A script that shows it, for ${CELLS[finding.example].id}`, finding.script, "Copy the script"),
  ];
}

function advice(result) {
  const note = noteOf(result);
  return [
    result.blame && h("p", null, `The fault is ${result.blame}'s: a float model fails in the same way.`),
    note?.advice && h("p", null, h("strong", null, "Instead: "), note.advice),
    note?.upstream && h("p", null, "Upstream thread: ", h("a", { href: note.upstream }, note.upstream)),
  ];
}

function cellView(cell) {
  const result = outcome(cell);
  const title = [h("p", { class: "soft" }, cell.setup ? link(cell.setup, "← All scenarios of this set-up") : link("ops", "← Op coverage")),
    h("h1", null, cell.id)];
  if (!result) return [title, h("p", null, "This run does not have this cell."), acrossRuns(cell)];
  const { error, emulated: _emulated, workaround: _workaround, ...metrics } = result.metrics ?? {};
  const facts = [
    ["Stage", result.stage], ["Rank", result.rank], ["Innermost frame", result.frame],
    ["Without FSDP", result.alone],
    ["Relative error", error === null ? "not finite" : error], ["Tolerance", result.tolerance],
    ...Object.entries(metrics).map(([name, value]) => [name.replaceAll("_", " "), Array.isArray(value) ? value.join(", ") || "none" : value]),
  ].filter(([, value]) => value !== undefined);
  const nearest = CELLS[currentRun().nearest[cell.index]];
  const mark = result.status === "pass" && cell.setup && worst(marksOf(cell));
  const [finding, stack] = [findingOf(result), DATA.texts[result.traceback]];
  return [
    title,
    h("div", { class: `card ${result.status === "wrong" ? "silent" : ""}` },
      h("p", { class: "lead" }, badge(result.status), " ", headline(result) || STATUSES[result.status][2]),
      result.message && result.message !== headline(result) && h("pre", null, result.message), advice(result),
      isRed(mark) && h("p", null, alarm("But this set-up fails in another use: "), markBadge(mark)), caveatsOf(result).map(caveat),
      nearest && h("p", null, h("strong", null, "Nearest set-up that passed: "), link(nearest.id)),
      finding && h("p", null, link(`finding/${result.finding}`, "Every cell with this cause"))),
    facts.length > 0 && h("dl", null, facts.map(([name, value]) => [h("dt", null, capital(name)), h("dd", null, figure(value))])),
    h("h2", null, "Run it again"), h("pre", null, rerun(cell)), copyButton("Copy the command", () => rerun(cell)),
    finding && reporting(finding, cell),
    acrossRuns(cell), stack && [h("h2", null, "Traceback"), h("pre", null, stack)],
  ];
}
