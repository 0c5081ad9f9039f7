// The grid, one square's scenarios, and op coverage.
const SETUPS = [["fsdp1", "before"], ["fsdp1", "after"], ["fsdp2", "before"], ["fsdp2", "after"]];

// The marks of the table for this cell's scenario: one if they are all alike.
function uses(cell) {
  const own = marksOf(cell).flatMap((mark, i) => (mark ? [[mark, DATA.columns[i]]] : []));
  const alike = distinct(own, ([mark]) => mark.word).length === 1;
  return alike ? markBadge(own[0][0], { plain: true }) : own.map(([mark, label]) => markBadge(mark, { label, plain: true }));
}

// Under a filter by status, a square says only where that status is.
function square(cells, scenario) {
  const [{ setup }] = cells;
  const where = asked("scenario") === scenario ? distinct(cells, (cell) => cell.check) : distinct(cells, (cell) => cell.scenario);
  const { worse, limits } = marksOf(cells[0]).some((mark) => mark?.kind === WORKS.kind) ? rowOf(cells[0]) : { worse: [], limits: [] };
  return h("a", { class: "square", href: address(setup) }, unseen(`${setup}: `),
    asked("status") ? badge(asked("status"), `in ${some(where, 2)}`) : uses(cells[0]),
    worse.length > 0 && h("span", { class: "caveat", title: worse.join(" ") }, "worse with some options"),
    limits.map((text) => h("span", { class: "caveat", title: text }, text.split(/[:;]/)[0])));
}

// The scenario that the menu or the words ask for if this run has it, and else a note.
function chosenScenario(scenarios) {
  const named = [...valuesOf(question().words, "way").slice(0, 1), ...valuesOf(question().words, "option")];
  const wanted = asked("scenario") || named.filter((name) => !["plain", "after"].includes(name)).sort().join("+");
  if (!wanted || scenarios.includes(wanted)) return [wanted || scenarios[0]];
  return [scenarios[0], h("p", { class: "alarm" }, `This run did not try it with ${wanted.split("+").map(scenarioName).join(" and ")}.`)];
}

function matrixView() {
  const scenarios = distinct(ranCells().filter((cell) => cell.setup), (cell) => cell.scenario).sort((a, b) => isPlain(b) - isPlain(a));
  const [scenario, note] = chosenScenario(scenarios);
  const found = filtered(ranCells());
  const sharded = found.filter((cell) => cell.setup);
  const everywhere = asked("scenario") !== scenario && asked("status");
  const here = everywhere ? sharded : sharded.filter((cell) => cell.scenario === scenario);
  const others = (asked("status") || asked("q")) && !everywhere ? distinct(sharded, (cell) => cell.scenario).filter((name) => name !== scenario) : [];
  const bySetup = Map.groupBy(here, (cell) => cell.setup);
  const last = (name) => ["native", currentRun().roles.control].indexOf(name);
  const firsts = [...Map.groupBy(here, (cell) => cell.name).values()].map((own) => own[0]);
  const backends = [...Map.groupBy(firsts, (cell) => cell.backend)].sort(([a], [b]) => last(a) - last(b));
  const row = (first) => h("tr", null, h("th", { scope: "row" }, first.recipe), SETUPS.map(([fsdp, order]) => {
    const own = bySetup.get(`${first.name}/${fsdp}/${order}`);
    return h("td", null, own ? square(own, scenario) : unseen("none"));
  }));
  const options = [...(asked("status") ? [["", "any"]] : []), ...scenarios.map((name) => [name, scenarioName(name)])];
  return [
    h("h1", null, "The matrix"),
    h("div", { class: "filters" }, searchBox("nf4, torchao int8"), backendChoice(), choice("Scenario", "scenario", options, everywhere ? "" : scenario), statusChoice()),
    note, others.length > 0 && h("p", null, "Also in other scenarios: ", others.map((name, i) => [i > 0 && ", ", h("a", { href: changed({ scenario: name }) }, scenarioName(name))]), "."),
    here.length ? h("table", { class: "matrix" },
      h("thead", null, h("tr", null, h("th", { scope: "col" }, "Recipe"),
        SETUPS.map(([fsdp, order]) => h("th", { scope: "col" }, `${fsdp.toUpperCase()}, quantized ${order}`)))),
      backends.map(([backend, own]) => h("tbody", null,
        h("tr", { class: "backend" }, h("th", { colspan: 5, scope: "rowgroup" }, backend)), own.map(row))))
      : h("p", null, "No sharded cell matches here. ", h("a", { href: address("ops", { q: asked("q") }) }, "See the op cells"), "."),
    markLegend(), foundCells(found),
  ];
}

// A scenario has one row. A check has a badge for each status that its world sizes gave.
function setupView(cells) {
  // On a narrow screen only the first columns show, so the worst come first.
  const worstFirst = (a, b) => severity(outcome(a).status) - severity(outcome(b).status) || isPlain(b.scenario) - isPlain(a.scenario);
  const failed = cells.filter((cell) => !["pass", "untested"].includes(outcome(cell).status)).sort(worstFirst);
  const checks = distinct([...failed, ...cells], (cell) => cell.check);
  const badges = (own) => {
    const groups = [...Map.groupBy(own, (cell) => outcome(cell).status).values()];
    const label = (group) => (groups.length > 1 ? `w${group.map((cell) => cell.ranks).join(", w")}` : undefined);
    return groups.length ? groups.map((group) => cellBadge(group[0], label(group))) : unseen("not run");
  };
  const rows = [...Map.groupBy(cells, (cell) => cell.scenario)].sort(([a], [b]) => isPlain(b) - isPlain(a)).map(([scenario, own]) => [
    [scenario.replaceAll("+", " + "), h("span", { class: "soft" }, ` w${distinct(own, (cell) => cell.ranks).join(", w")}`)],
    ...checks.map((check) => badges(own.filter((cell) => cell.check === check)))]);
  const here = new Set(cells.map((cell) => cell.index));
  const found = currentRun().findings.map((finding) => [finding, cellsOf(finding).filter((cell) => here.has(cell.index))]).filter(([, own]) => own.length);
  const limits = [...new Set(cells.flatMap((cell) => caveatsOf(outcome(cell))))];
  return [
    h("h1", null, place.path),
    found.length > 0 && h("section", { id: "why" }, paged(found, ([finding, own]) => findingCard(finding, own), "div", 3)),
    soft("Each scenario changes one thing, and a + joins several; w2 means two ranks. Open a cell for its evidence."),
    table("Scenarios and checks", "", ["Scenario", ...checks], rows), limits.map((text) => caveat(`* ${capital(text)}`)),
  ];
}

function opsView() {
  const cells = filtered(ranCells().filter((cell) => !cell.setup));
  const ops = distinct(cells, (cell) => cell.check);
  // An error names the tensor's class and one op, and the reader needs the other missing ones too.
  const recipes = new Set(cells.map((cell) => cell.name));
  const lacking = ranCells().filter((cell) => recipes.has(cell.name) && outcome(cell).metrics?.missing?.length);
  const neededBy = Map.groupBy(cells.filter((cell) => outcome(cell).metrics?.needed_by), (cell) => outcome(cell).metrics.needed_by);
  return [
    h("h1", null, "Op coverage"),
    soft("An op passes if it keeps the quantized type and gives the same values as on the dequantized weight."),
    h("div", { class: "filters" }, searchBox("torchao split"), backendChoice(), statusChoice()),
    cells.length ? table("Ops by recipe", "ops", ["Recipe", ...ops], [...Map.groupBy(cells, (cell) => cell.name)].map(([name, own]) =>
      [name, ...ops.map((op) => cellBadge(own.find((cell) => cell.check === op), ""))])) : h("p", null, "No op cell matches."),
    legend("* A pass with a limit, which its page gives.", "A blank square did not run, or does not match the search."),
    neededBy.size > 0 && [h("h2", null, "What needs each op"),
      h("dl", null, [...neededBy].map(([part, own]) => [h("dt", null, part), h("dd", null, distinct(own, (cell) => cell.check).join(", "))]))],
    lacking.length > 0 && [h("h2", null, "What FSDP2 needs and a tensor lacks"),
      soft("docs/tensor-subclass.md, in qfsdp-matrix, says what each is for."),
      h("ul", null, lacking.map((cell) => h("li", null, link(cell.id, cell.name), ": ", h("code", null, outcome(cell).metrics.missing.join(", ")))))],
  ];
}
