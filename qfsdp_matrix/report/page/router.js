// Draws the view that the address names.
const VIEWS = new Map([
  ["", ["Table", frontView]], ["findings", ["Findings", findingsView]], ["ops", ["Ops", opsView]],
  ["memory", ["Memory", memoryView]], ["releases", ["Releases", releasesView]],
]);

function view(path) {
  if (VIEWS.has(path)) return VIEWS.get(path)[1]();
  if (BY_ID.has(path)) return cellView(BY_ID.get(path));
  if (path.startsWith("finding/")) return findingView(path.slice("finding/".length));
  const cells = ranCells().filter((cell) => cell.id.startsWith(path.replace(/\/?$/, "/")));
  if (!cells.length) return [h("h1", null, "Not in this run"), h("p", null, `No cell starts with ${path}. `, link("", "See the table"), ".")];
  const oneSetup = cells.every((cell) => cell.setup && cell.setup === cells[0].setup);
  return oneSetup ? setupView(cells) : [h("h1", null, path), cellList(cells)];
}

function warnings() {
  const lost = asked("run") && !runNamed(asked("run"));
  return [alarm(currentRun().unfinished), lost && alarm(" The run that this link names is not on this page, so the first is shown.")];
}

function versions() {
  const run = currentRun();
  const other = (each) => h("li", null, h("a", { href: changed({ run: each.key, from: "" }), "aria-current": each === run && "true" }, each.label));
  return [
    h("p", { id: "stack" }, `${run.stack}. `, run.date && h("time", null, `Run on ${run.date}. `), run.scope.not),
    DATA.runs.length > 1 && h("details", null, h("summary", null, "Other runs"), h("ul", null, DATA.runs.map(other))),
  ];
}

function draw() {
  readAddress();
  // So that the address, as it is copied, names its run.
  if (!asked("run")) history.replaceState(null, "", changed({ run: currentRun().key }));
  const fill = (id, content) => document.getElementById(id).replaceChildren(...h("div", null, content).childNodes);
  fill("views", [...VIEWS].map(([path, [name]]) => h("a", { href: address(path), "aria-current": path === place.path && "page" }, name)));
  fill("device", currentRun().device);
  fill("warnings", warnings());
  fill("versions", versions());
  fill("main", view(place.path));
  document.title = `${document.querySelector("h1").textContent} · qfsdp-matrix`;
}

function setQuery(key, value) {
  const caret = document.activeElement.selectionStart;
  history.replaceState(null, "", changed({ [key]: value }));
  draw();
  const field = document.getElementById(`filter-${key}`);
  field.focus();
  if (key === "q") field.setSelectionRange(caret, caret);
}

const focusMain = () => document.getElementById("main").focus({ preventScroll: true });
document.getElementById("skip").addEventListener("click", focusMain);
addEventListener("hashchange", () => {
  draw();
  scrollTo(0, 0);
  focusMain();
});
draw();
