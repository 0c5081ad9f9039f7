// The cells of one set-up, and op coverage.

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
