// One cell in every run, and what changed between two runs.

function badgeIn(cell, run) {
  const result = outcome(cell, run);
  return result ? badge(result.status, undefined, address(cell.id, { run: run.key })) : "not run, so it is not known";
}

function acrossRuns(cell) {
  return DATA.runs.length > 1 && [h("h2", null, "In other runs"),
    table("This cell in each run", "", ["Stack", "Status"], DATA.runs.map((run) => [run.label, badgeIn(cell, run)]))];
}

function changeCard(cells, old, now) {
  const [before, after] = [outcome(cells[0], old), outcome(cells[0], now)];
  const where = (key) => some(distinct(cells, key));
  return h("article", { class: `card ${after.status === "wrong" ? "silent" : ""}` },
    h("h2", null, badgeIn(cells[0], old), " → ", badgeIn(cells[0], now), ` ${cells[0].backend} ${where((cell) => cell.recipe)}: ${where((cell) => cell.check)}`),
    soft(`${plural(cells.length, "cell")}, in ${where((cell) => (cell.setup ? `${cell.fsdp}/${cell.order}/${cell.scenario}` : "the ops"))}.`),
    before.finding && soft("Was: ", findingOf(before, old).title), after.finding && h("p", null, "Now: ", findingOf(after, now).title),
    h("details", null, h("summary", null, "Cells"),
      paged(cells, (cell) => h("li", null, h("a", { href: address(cell.id, { run: now.key }) }, cell.id)), "ul", 20)));
}

function releasesView() {
  const title = h("h1", null, "Releases");
  if (DATA.runs.length < 2) {
    return [title, h("p", null, "This report holds one run. To compare several: ", h("code", null, "qfsdp-matrix report OLD NEW --out DIR"))];
  }
  const now = currentRun();
  const old = runNamed(asked("from")) ?? DATA.runs[now.neighbour];
  const both = CELLS.filter((cell) => outcome(cell, old) && outcome(cell, now));
  const fits = [searcher(old), searcher(now)];
  const differs = (cell, key) => outcome(cell, old)[key] !== outcome(cell, now)[key];
  const moved = both.filter((cell) => (differs(cell, "status") || differs(cell, "symptom")) && fits.some((fit) => fit(cell)));
  const anew = moved.filter((cell) => !differs(cell, "status")).length;
  const groups = [...Map.groupBy(moved, (cell) => [old, now].map((run) => outcome(cell, run).finding ?? cell.backend).join()).values()]
    .sort((a, b) => severity(outcome(a[0], now).status) - severity(outcome(b[0], now).status) || b.length - a.length);
  const packages = [...new Set(DATA.runs.flatMap((run) => Object.keys(run.versions)))];
  const differing = packages.filter((name) => old.versions[name] && now.versions[name] && old.versions[name] !== now.versions[name]);
  return [
    title,
    table("Runs", "runs", ["Run", "Compare", ...packages, "Date"], DATA.runs.map((run) => [
      h("a", { href: address("releases", { run: run.key }), "aria-current": run === now && "true" }, run.device),
      run === now ? h("strong", null, "this run") : run === old ? h("strong", null, "from here") : h("a", { href: changed({ from: run.key }) }, "compare"),
      ...packages.map((name) => run.versions[name] ?? "–"), run.date ?? "none"])),
    h("h2", null, "What changed"),
    h("p", { id: "upgrade" }, differing.map((name) => `${name} ${old.versions[name]} → ${now.versions[name]}`).join("; ")),
    h("div", { class: "filters" }, searchBox("bitsandbytes")),
    old.device !== now.device && h("p", { class: "alarm" }, `A change may be the device's doing: one run is on ${old.device}, and the other on ${now.device}.`),
    h("p", { role: "status" }, `${plural(moved.length - anew, "cell")} changed status, of the ${both.length.toLocaleString("en")} in both runs.`,
      anew > 0 && ` ${anew.toLocaleString("en")} more still fail, for a new reason.`),
    paged(groups, (cells) => changeCard(cells, old, now), "div", 20),
  ];
}
