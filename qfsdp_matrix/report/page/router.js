// Draws the view that the address names.
const VIEWS = new Map([
  ["", ["Answer", answerView]], ["matrix", ["Matrix", matrixView]], ["findings", ["Findings", findingsView]], ["ops", ["Ops", opsView]],
  ["memory", ["Memory", memoryView]], ["releases", ["Releases", releasesView]],
]);

function view(path) {
  if (VIEWS.has(path)) return VIEWS.get(path)[1]();
  if (BY_ID.has(path)) return cellView(BY_ID.get(path));
  if (path.startsWith("finding/")) return findingView(path.slice("finding/".length));
  const cells = ranCells().filter((cell) => cell.id.startsWith(path.replace(/\/?$/, "/")));
  if (!cells.length) return [h("h1", null, "Not in this run"), h("p", null, `No cell starts with ${path}. `, link("matrix", "See the matrix"), ".")];
  const oneSetup = cells.every((cell) => cell.setup && cell.setup === cells[0].setup);
  return oneSetup ? setupView(cells) : [h("h1", null, path), cellList(cells)];
}

// On a phone the versions fold away, so that the answer is on the first screen.
function stackBar(open) {
  const run = place.path === "releases" ? compared()[1] : currentRun();
  const lost = asked("run") && !runNamed(asked("run"));
  return [
    h("details", { open: (open || innerWidth > 760) && "" },
      h("summary", null, h("span", { class: "device" }, run.device), " ", run.date && h("time", null, run.date)),
      h("span", null, run.stack.slice(run.device.length + 2), ". ", run.scope.not), " ",
      DATA.runs.length > 1 && choice("Run", "run", runOptions(), currentRun().key)),
    alarm(run.unfinished), lost && alarm("The run that this link names is not on this page, so the first is shown."),
  ];
}

function draw(picking = false) {
  readAddress();
  // So that the address, as it is copied, names its run.
  if (!asked("run")) history.replaceState(null, "", changed({ run: currentRun().key }));
  const fill = (id, content) => document.getElementById(id).replaceChildren(...h("div", null, content).childNodes);
  fill("views", [...VIEWS].map(([path, [name]]) => h("a", { href: address(path), "aria-current": path === place.path && "page" }, name)));
  fill("stack", stackBar(picking));
  fill("main", view(place.path));
  document.title = `${document.querySelector("h1").textContent} · qfsdp-matrix`;
}

// Another run has its own pair to compare, and words that are typed overrule the menus.
function outdatedBy(key, value) {
  if (key === "run") return { from: "", to: "" };
  if (key !== "q") return {};
  const { ofKind, purposes } = understand(value);
  const named = { scenario: ofKind("scenario"), fsdp: ofKind("fsdp"), backend: ofKind("library"), for: purposes.filter((name) => PURPOSES.has(name)) };
  return Object.fromEntries(Object.keys(named).filter((name) => named[name].length).map((name) => [name, ""]));
}

function setQuery(key, value) {
  const caret = document.activeElement.selectionStart;
  history.replaceState(null, "", changed({ [key]: value, ...outdatedBy(key, value) }));
  draw(key === "run");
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
