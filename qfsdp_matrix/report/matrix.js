// The first screen, one square's scenarios, and op coverage.
const SETUPS = [["fsdp1", "before"], ["fsdp1", "after"], ["fsdp2", "before"], ["fsdp2", "after"]];
const USES = Object.keys(DATA.uses);

// The worst over the cells' cases, which differ in world size.
function useStatus(cells, use) {
  const statuses = cells.map((cell) => DATA.texts[currentRun().uses[cell.caseIndex]][use]);
  return WORST_FIRST.find((status) => statuses.includes(status)) ?? "untested";
}

function square(cells, scenario) {
  const shown = cells.filter((cell) => cell.scenario === scenario);
  const statuses = USES.map((_, use) => useStatus(shown, use));
  const alike = statuses.every((status) => status === statuses[0] && status !== "pass" && status !== "wrong");
  const counted = (cell) => cell.scenario === scenario && Object.values(DATA.uses).flat().includes(cell.check);
  const silent = cells.filter((cell) => outcome(cell).status === "wrong" && !counted(cell));
  const elsewhere = statuses.includes("wrong") ? [] : distinct(silent, (cell) => (cell.scenario === scenario ? cell.check : cell.scenario));
  const partly = alike && statuses[0] === "untested" && shown.some((cell) => outcome(cell).status === "pass");
  const word = !shown.length ? "not run" : partly ? "partly run" : undefined;
  return h("a", { class: "square", href: address(cells[0].setup) },
    unseen(`${cells[0].setup}: `),
    alike ? badge(statuses[0], word) : USES.map((use, i) => badge(statuses[i], use)),
    partlyQuantized(shown).map((text) => h("span", { class: "alarm" }, text)),
    elsewhere.length > 0 && h("span", { class: "alarm" },
      `≠ wrong in ${elsewhere.length > 2 ? plural(elsewhere.length, "other scenario") : elsewhere.join(", ")}`));
}

function matrixView() {
  const cells = ranCells().filter((cell) => cell.setup);
  const scenarios = distinct(cells, (cell) => cell.scenario).sort((a, b) => isPlain(b) - isPlain(a));
  const scenario = place.query.get("scenario") ?? scenarios[0];
  const status = place.query.get("status");
  const setups = groupBy(cells, (cell) => cell.setup);
  const recipes = [...groupBy(cells, (cell) => cell.name).values()].filter((own) =>
    searchMatches(own[0].name) && (!status || own.some((cell) => cell.scenario === scenario && outcome(cell).status === status)));
  const last = (name) => ["native", currentRun().roles.control].indexOf(name);
  const backends = [...groupBy(recipes.map((own) => own[0]), (cell) => cell.backend)].sort(([a], [b]) => last(a) - last(b));
  const silent = distinct(cells.filter((cell) => outcome(cell).status === "wrong"), (cell) => cell.name);
  const row = (first) => h("tr", null, h("th", { scope: "row" }, first.recipe), SETUPS.map(([fsdp, order]) => {
    const own = setups.get(`${first.name}/${fsdp}/${order}`);
    return h("td", null, own ? square(own, scenario) : unseen("not run"));
  }));
  return [
    h("h1", null, "Does my quantization recipe work under FSDP?"),
    silent.length > 0 && h("p", null,
      h("span", { class: "alarm" }, `${plural(silent.length, "recipe")} can go wrong with no error.`), " ",
      h("a", { href: address("findings", { status: "wrong" }) }, "See the silent faults"), "."),
    h("div", { class: "filters" }, searchBox("nf4, torchao int8"),
      choice("Scenario", "scenario", scenarios.map((name) => [name, name])), choice("Status", "status", anyOf(WORST_FIRST))),
    legend(),
    recipes.length ? h("table", { class: "matrix" },
      h("thead", null, h("tr", null, h("th", { scope: "col" }, "Recipe"),
        SETUPS.map(([fsdp, order]) => h("th", { scope: "col" }, `${fsdp.toUpperCase()}, quantized ${order}`)))),
      backends.map(([backend, own]) => h("tbody", null,
        h("tr", { class: "backend" }, h("th", { colspan: 5, scope: "rowgroup" }, backend)), own.map(row))))
      : h("p", null, "No sharded cell matches. ", link("ops", "See the op cells"), "."),
  ];
}

function setupView(cells) {
  const checks = distinct(cells, (cell) => cell.check);
  const rows = [...groupBy(cells, (cell) => `${cell.scenario}/${cell.size}`).values()]
    .sort((a, b) => isPlain(b[0].scenario) - isPlain(a[0].scenario))
    .map((own) => [[own[0].scenario, h("span", { class: "soft" }, ` ${[own[0].size, ...partlyQuantized(own)].join(", ")}`)],
      ...checks.map((check) => cellBadge(own.find((cell) => cell.check === check)))]);
  const here = new Set(cells);
  const found = findings().map((own) => own.filter((cell) => here.has(cell))).filter((own) => own.length);
  return [
    h("h1", null, place.path),
    soft("Each scenario changes one thing, and a + joins several; w2 means two ranks. Open a cell for its evidence."),
    table("Scenarios and checks", "", ["Scenario", ...checks], rows),
    found.length > 0 && h("h2", null, "Why"), found.map(findingCard),
  ];
}

function opsView() {
  const cells = ranCells().filter((cell) => !cell.setup);
  const ops = distinct(cells, (cell) => cell.check);
  const recipes = [...groupBy(cells, (cell) => cell.name)].filter(([name]) => searchMatches(name));
  const lacking = cells.filter((cell) => outcome(cell).metrics?.missing?.length && searchMatches(cell.name));
  return [
    h("h1", null, "Op coverage"),
    soft("An op passes if it keeps the quantized type and gives the same values as on the dequantized weight."),
    h("div", { class: "filters" }, searchBox("torchao")), legend(),
    recipes.length ? table("Ops by recipe", "ops", ["Recipe", ...ops], recipes.map(([name, own]) =>
      [name, ...ops.map((op) => cellBadge(own.find((cell) => cell.check === op), ""))])) : h("p", null, "No op cell matches."),
    lacking.length > 0 && [h("h2", null, "Ops that FSDP2 dispatches and a tensor lacks"),
      h("ul", null, lacking.map((cell) => h("li", null, link(cell.id, cell.name), ": ", h("code", null, outcome(cell).metrics.missing.join(", ")))))],
  ];
}
