// One cell in every run, and what changed between two runs.
const runName = (run) => `${run.stack} (${run.date ?? "no date"})`;
const runOptions = () => DATA.runs.map((run, index) => [String(index), runName(run)]);

function badgeIn(cell, run) {
  const result = outcome(cell, run);
  return result ? badge(result.status, undefined, address(cell.id, { run: String(DATA.runs.indexOf(run)) })) : "not run";
}

function acrossRuns(cell) {
  return DATA.runs.length > 1 && [h("h2", null, "In other releases"),
    table("This cell in each run", "", ["Stack", "Status"], DATA.runs.map((run) => [runName(run), badgeIn(cell, run)]))];
}

function releasesView() {
  const title = h("h1", null, "Releases");
  if (DATA.runs.length < 2) {
    return [title, h("p", null, "This report holds one run. To compare several: ", h("code", null, "qfsdp-matrix report OLD NEW --out DIR"))];
  }
  const [from, to] = [place.query.get("from") ?? "1", place.query.get("to") ?? "0"];
  const [old, now] = [DATA.runs[from] ?? DATA.runs[1], DATA.runs[to] ?? DATA.runs[0]];
  const both = CELLS.filter((cell) => outcome(cell, old) && outcome(cell, now));
  const changed = both.filter((cell) => outcome(cell, old).status !== outcome(cell, now).status && searchMatches(cell.id));
  const groups = [...groupBy(changed, (cell) => [old, now].map((run) => outcome(cell, run).finding ?? cell.backend).join()).values()]
    .sort((a, b) => severity(outcome(a[0], now).status) - severity(outcome(b[0], now).status) || b.length - a.length);
  const card = (cells) => {
    const [before, after] = [outcome(cells[0], old), outcome(cells[0], now)];
    return h("article", { class: `card ${after.status === "wrong" ? "silent" : ""}` },
      h("h2", null, badgeIn(cells[0], old), " → ", badgeIn(cells[0], now), ` ${cells[0].backend}, ${plural(cells.length, "cell")}`),
      before.finding && soft("Was: ", headline(before).slice(0, 260)), after.finding && h("p", null, "Now: ", headline(after).slice(0, 260)),
      h("details", null, h("summary", null, "Cells"),
        paged(cells, (cell) => h("li", null, h("a", { href: address(cell.id, { run: to }) }, cell.id)), "ul", 20)));
  };
  const packages = [...new Set(DATA.runs.flatMap((run) => Object.keys(run.environment.packages)))].filter((name) => name !== "qfsdp-matrix");
  return [
    title, soft("A cell's own page shows the versions that it passed in."),
    table("Runs", "", ["Run", ...packages, "Date"], DATA.runs.map((run, index) => [
      h("a", { href: address("", { run: String(index) }) }, `${index + 1}: ${run.device}`),
      ...packages.map((name) => run.environment.packages[name] ?? "none"), run.date ?? "none"])),
    h("h2", null, "What changed"),
    h("div", { class: "filters" }, choice("From", "from", runOptions(), from), choice("To", "to", runOptions(), to), searchBox("bitsandbytes")),
    old.device !== now.device && h("p", { class: "alarm" }, `A change may be the device's doing: one run is on ${old.device}, and the other on ${now.device}.`),
    h("p", { role: "status" }, `${plural(changed.length, "cell")} changed status, of the ${both.length.toLocaleString("en")} in both runs.`),
    paged(groups, card),
  ];
}
