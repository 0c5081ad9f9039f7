// The list of findings, and one finding.
const cellsOf = (finding) => finding.cells.map((index) => CELLS[index]);

function findingCard(finding, cells) {
  const result = outcome(cells[0]);
  return h("article", { class: `card ${result.status === "wrong" ? "silent" : ""}` },
    h("h2", null, badge(result.status), " ", link(`finding/${finding.signature}`, finding.title)),
    noteOf(result) && h("p", null, noteOf(result).cause),
    soft(`${some(distinct(cells, (cell) => cell.recipe), 6)}. ${plural(cells.length, "cell")}${cells[1] ? ", such as" : ":"} `, link(cells[0].id), "."));
}

function findingsView() {
  const { findings, scope } = currentRun();
  const matching = new Set(filtered(ranCells()));
  const found = findings.map((finding) => [finding, cellsOf(finding).filter((cell) => matching.has(cell))]).filter(([, own]) => own.length);
  return [
    h("h1", null, "Findings"), soft("A finding is one cause, with every cell that it turns red. Silent faults come first."),
    h("div", { class: "filters" }, searchBox("part of an error message"), backendChoice(), statusChoice()),
    h("p", { role: "status" }, `${plural(found.length, "finding")}. ${scope.ran} `, alarm(scope.not)),
    !found.length && pastedError(), paged(found, ([finding, own]) => findingCard(finding, own)),
  ];
}

function findingView(signature) {
  const finding = findingOf({ finding: signature });
  if (!finding) {
    const others = DATA.runs.filter((run) => findingOf({ finding: signature }, run));
    return [h("h1", null, "Finding"), h("p", null, "This run has no such finding. ", link("findings", "See all findings"), "."),
      others.map((run) => h("p", null, "It is in ", h("a", { href: changed({ run: run.key }) }, run.label)))];
  }
  const cells = cellsOf(finding);
  const result = outcome(cells[0]);
  const note = noteOf(result);
  const rows = finding.fates.flatMap(([fate, index, stack], i) =>
    (index === null ? [] : [[DATA.texts[stack], h("a", { href: address(CELLS[index].id, { run: DATA.runs[i].key }) }, fate)]]));
  return [
    h("h1", null, finding.title), h("p", { class: "lead" }, badge(result.status), " ", note?.cause),
    h("pre", null, result.message), advice(result), caveatsOf(result).map(caveat), reporting(finding, cells.find((cell) => cell.index === finding.example) ?? cells[0]),
    h("h2", null, "Versions"),
    soft("Of the runs on this page, these could show it:"), table("This finding in each run", "", ["Stack", "This finding"], rows),
    soft(`Signature ${signature}. Stage: ${result.stage ?? "none"}. Innermost frame: ${result.frame ?? "none"}.`),
    cellList(cells),
  ];
}
