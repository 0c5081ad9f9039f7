// The front page: a search box, a headline for what was typed, and the table.
const LOOKS = new Map(KINDS.map((kind, i) => [kind, [["wrong", "≠"], ["error", "✕"], ["untested", "?"], ["pass", "✓"]][i]]));
const MEANINGS = {
  shards: "each rank holds only its share, and the output is right",
  infers: "the output is right in eval mode",
  trains: "gradients and updates are right",
  saves: "the state dict and the checkpoint hold the whole model",
  resumes: "a run goes on from a checkpoint of the whole model",
  adapters: "a run goes on from its saved LoRA adapters alone",
};

// A mark leads to the cell that showed it.
function markBadge(mark) {
  const [look, symbol] = LOOKS.get(mark.kind);
  const href = mark.cell && address(mark.cell.id);
  return h(href ? "a" : "span", { class: `status ${look}`, href, title: mark.word },
    h("span", { "aria-hidden": "true" }, `${symbol} `), mark.word);
}

const markLegend = () => h("div", { class: "legend" }, MARKS.map((mark) => markBadge(mark)), "Dark red means that no error is raised.");

// One mark for all of the columns with fix. It leads to that very case.
function withFix({ fixed }) {
  if (!fixed.some(Boolean)) return null;
  const left = DATA.columns.filter((_, i) => fixed[i] && fixed[i].kind !== WORKS.kind);
  const { cell, ...mark } = worst(fixed);
  const href = cell && address(cell.case);
  if (left.length === 1) return h(href ? "a" : "span", { class: `status partly ${mark.kind === KINDS[0] ? "silently" : ""}`, title: mark.word, href }, `all but ${left[0]}`);
  return markBadge({ ...mark, cell: cell && { id: cell.case } });
}

function adviceLines([text, evidence]) {
  const { lines, ...scripts } = currentRun().code[evidence] ?? {};
  return [
    h("p", null, h("strong", null, text), " ", link(evidence, "See what passed"), "."),
    Object.entries(scripts).map(([purpose, index]) => codeBlock(`A whole script, for ${purpose.replace("lora", "LoRA")}`, index, "Copy the script")),
    lines !== undefined && codeBlock("The lines that were tested", lines, "Copy the code"),
  ];
}

// One sentence, which opens on the rest.
function reasons(row, ofUses) {
  const why = (mark) => mark.cell && DATA.texts[outcome(mark.cell).why];
  const first = [...ofUses(row.marks), ...row.marks].find(isRed) ?? worst(row.marks);
  const lead = why(first) || (first.kind === WORKS.kind ? "All of this works." : "Not all of this was run.");
  const others = (marks) => distinct(marks.filter(isRed), why).filter((text) => text !== lead);
  const details = h("details", null, h("summary", null, first.seenIn && `Not run like this; seen in a simpler set-up (${first.seenIn}). `, lead,
    first.kind === WORKS.kind && row.worse.length > 0 && " Some options make it worse.",
    first.kind === WORKS.kind && row.limits.length > 0 && " It has limits."));
  const rest = () => h("div", null,
    others(row.marks).map((text) => h("p", null, text)), row.advice.map(adviceLines),
    others(row.fixed).map((text) => h("p", null, `Still with fix: ${text}`)),
    row.worse.map((text) => h("p", null, text)), row.limits.map(caveat),
    h("p", null, link(`${row.format.recipe}/${row.fsdp}/${row.options.includes("after") ? "after" : "before"}`, "Every scenario and check")));
  details.addEventListener("toggle", () => details.append(rest()), { once: true });
  return details;
}

function rowTable(rows, ofUses) {
  const colspan = DATA.columns.length + 2;
  const drawRow = (row) => [
    h("tr", { class: "marks" }, h("th", { scope: "row" }, `${row.fsdp.toUpperCase()}, ${scenarioName(row.way)}`),
      row.marks.map((mark, i) => h("td", { "data-column": capital(DATA.columns[i]) }, mark && markBadge(mark))),
      h("td", { class: "fix", "data-column": "With fix" }, withFix(row))),
    h("tr", { class: "why" }, h("td", { colspan }, reasons(row, ofUses))),
  ];
  const drawFormat = ([format, own]) => h("tbody", null,
    h("tr", { class: "format" }, h("th", { colspan, scope: "rowgroup" }, h("span", null, `${format.recipe.split("/")[0]} `), format.setting,
      own[0].options.length > 0 && h("span", null, ` + ${own[0].options.map(scenarioName).join(" + ")}`))),
    own.map(drawRow));
  const headings = ["Set-up", ...DATA.columns.map(capital), "With fix"];
  const whole = h("table", { class: "rows" }, h("thead", null, h("tr", null, headings.map((text) => h("th", { scope: "col" }, text)))));
  return [
    paged([...Map.groupBy(rows, (row) => row.format)], drawFormat, whole, 8), markLegend(),
    h("dl", { class: "soft" }, DATA.columns.map((name) => [h("dt", null, capital(name)), h("dd", null, MEANINGS[name])])),
  ];
}

function verdictCard({ rows, untested, verdict, counts, redElsewhere, mended, untried }) {
  const { words, unknown } = question();
  const left = mended.filter((row) => isRed(worst(row.fixed))).length;
  const count = ([kind, number]) => [h("span", { class: `status ${LOOKS.get(kind)[0]}` }, `${number} ${kind}`), " "];
  return h("section", { id: "verdict", class: `verdict ${verdict}`, role: "status" },
    h("p", null, h("strong", null, DATA.verdicts[verdict]), " ",
      rows.length ? [`Of ${plural(rows.length, "set-up")}: `, [...counts].map(count)] : `There is no verdict for ${some(untested) || "that"}.`,
      redElsewhere.length > 0 && `Working, but failing in another use: ${redElsewhere.length}.`),
    mended.length > 0 && h("p", null, `Working with fix: ${mended.length}${left ? ` (${left} still failing in another use)` : ""}.`, untried.length > 0 && ` Not run with fix: ${untried.length}.`),
    !mended.length && verdict !== "works" && h("p", null, "To check your own job: ", h("code", null, DATA.commands.audit)),
    unknown.length > 0 && h("p", null, alarm(`Not understood, so not taken into account: ${some(unknown, 8)}.`)),
    words.filter((word) => word.remark).map((word) => soft(word.remark)));
}

function frontView() {
  const typed = asked("q").trim();
  const { words } = question();
  const error = typed && pastedError();
  const isId = typed.includes("/") && CELLS.some((cell) => cell.id.startsWith(typed.replace(/^#/, "")));
  const answer = typed && !error && !isId && reply(question());
  const rows = typed ? answer.rows ?? [] : fittingRows(question()).rows;
  const example = (text) => h("a", { href: address("", { q: text }) }, text);
  return [
    h("div", { class: "hero" }, h("h1", null, "Does my quantized model work under FSDP?"), searchBox("QLoRA, load_in_8bit, or an error"),
      answer ? h("p", { id: "matched", class: "soft" }, `Matched: ${words.map((word) => word.say).join(", ") || "nothing"}`)
        : !typed && h("p", { class: "examples" }, DATA.examples.map(example))),
    error, answer && verdictCard(answer),
    rows.length > 0 && [
      h("p", { class: "about-fix" }, h("code", null, DATA.commands.fix), " runs your job unchanged, and makes its frozen quantized weights shard. Install it with ",
        h("code", null, "pip install ."), " in a checkout."),
      rowTable(rows, answer ? answer.ofUses : (marks) => marks)],
    typed && (!rows.length || valuesOf(words, "check").length > 0) && !answer.untested?.some((name) => !question().unknown.includes(name)) && foundCells(filtered(ranCells())),
    !typed && !rows.length && soft("This run has no row of a quantized, sharded model. See the ", link("findings", "findings"), " and the ", link("ops", "ops"), "."),
  ];
}
