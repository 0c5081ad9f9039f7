// Draws the view that the address names.
const VIEWS = new Map([
  ["", ["Matrix", matrixView]], ["findings", ["Findings", findingsView]], ["ops", ["Ops", opsView]],
  ["memory", ["Memory", memoryView]], ["releases", ["Releases", releasesView]],
]);

function view(path) {
  if (VIEWS.has(path)) return VIEWS.get(path)[1]();
  if (BY_ID.has(path)) return cellView(BY_ID.get(path));
  if (path.startsWith("finding/")) return findingView(path.slice("finding/".length));
  const cells = ranCells().filter((cell) => cell.id.startsWith(path.replace(/\/?$/, "/")));
  if (!cells.length) return [h("h1", null, "Not in this run"), h("p", null, `No cell starts with ${path}. `, link("", "See the matrix"), ".")];
  const oneSetup = cells.every((cell) => cell.setup && cell.setup === cells[0].setup);
  return oneSetup ? setupView(cells) : [h("h1", null, path), cellList(cells)];
}

function stackBar() {
  const run = currentRun();
  const cut = run.stack.indexOf(": ");
  return [
    h("span", { class: "device" }, run.stack.slice(0, cut)), h("span", null, run.stack.slice(cut + 2)), run.date && h("time", null, run.date),
    !run.complete && h("span", { class: "alarm" }, "This run is unfinished."),
    DATA.runs.length > 1 && choice("Run", "run", runOptions()),
  ];
}

function draw() {
  readAddress();
  const fill = (id, content) => document.getElementById(id).replaceChildren(...h("div", null, content).childNodes);
  fill("views", [...VIEWS].map(([path, [name]]) => h("a", { href: address(path), "aria-current": path === place.path && "page" }, name)));
  fill("stack", stackBar());
  fill("main", view(place.path));
  document.title = `${document.querySelector("h1").textContent} · qfsdp-matrix`;
}

function setQuery(key, value) {
  const caret = document.activeElement.selectionStart;
  history.replaceState(null, "", address(place.path, { ...Object.fromEntries(place.query), [key]: value }));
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
