// Building blocks. Text only ever enters the page as text nodes.
const STATUSES = {
  pass: ["✓", "works", "Ran, and the numbers are right."],
  wrong: ["≠", "wrong", "No error, and the result is wrong."],
  error: ["✕", "error", "Raises an exception."],
  crash: ["✕", "crash", "A rank dies."],
  hang: ["✕", "hang", "A rank stops answering."],
  unsupported: ["–", "unsupported", "Refused on purpose."],
  untested: ["?", "untested", "This machine cannot tell."],
  harness_error: ["!", "harness error", "The harness failed."],
};

function h(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const link = (path, ...text) => h("a", { href: address(path) }, text.length ? text : path);
const unseen = (text) => h("span", { class: "unseen" }, text);
const soft = (...text) => h("p", { class: "soft" }, text);

function badge(status, label, href) {
  const [symbol, word] = STATUSES[status];
  return h(href ? "a" : "span", { class: `status ${status}`, href, title: word },
    h("span", { "aria-hidden": "true" }, symbol, label === "" ? "" : " "),
    label ?? word, label !== undefined && unseen(` ${word}`));
}

function cellBadge(cell, label) {
  const result = cell && outcome(cell);
  if (!result) return unseen("not run");
  const limits = result.status === "pass" ? caveatsOf(result).join("; ") : "";
  return [badge(result.status, label, address(cell.id)), limits && h("abbr", { title: limits }, "*")];
}

function legend(...more) {
  return h("div", { class: "legend" }, ["pass", "wrong", "error", "unsupported", "untested"].map(
    (status) => h("span", null, badge(status), " ", STATUSES[status][2])), more.map((text) => h("span", null, text)));
}

function table(label, kind, headings, rows) {
  return h("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label },
    h("table", { class: kind },
      h("thead", null, h("tr", null, headings.map((text) => h("th", { scope: "col" }, text)))),
      h("tbody", null, rows.map(([name, ...rest]) =>
        h("tr", null, h("th", { scope: "row" }, name), rest.map((item) => h("td", null, item)))))));
}

function control(label, key, field) {
  field.id = `filter-${key}`;
  field.addEventListener("input", () => setQuery(key, field.value));
  return h("label", null, label, " ", field);
}

function choice(label, key, options, chosen = place.query.get(key)) {
  // A filter that another run cannot meet still applies, so it must still show.
  const kept = chosen && !options.some(([value]) => value === chosen) ? [[chosen, `${chosen} (not in this run)`]] : [];
  return control(label, key, h("select", null,
    [...options, ...kept].map(([value, text]) => h("option", { value, selected: value === chosen }, text))));
}

const searchBox = (hint) =>
  control("Search", "q", h("input", { type: "search", placeholder: hint, value: asked("q"), autocomplete: "off", spellcheck: "false" }));

const backendChoice = () => choice("Library", "backend", anyOf(distinct(ranCells(), (cell) => cell.backend)));
const statusChoice = () => choice("Status", "status", anyOf(WORST_FIRST));
const alarm = (text) => text && h("span", { class: "alarm" }, text);
const caveat = (text) => h("span", { class: "caveat" }, `${capital(text)}.`);

function cellList(cells, size) {
  const item = (cell) => h("li", null, badge(outcome(cell).status), " ", link(cell.id));
  return [h("h2", null, plural(cells.length, "cell")), paged(cells, item, "ul", size)];
}

// What a search found, the failures first.
const foundCells = (cells) => asked("q").trim() && h("section", { id: "found" },
  cellList([...cells].sort((a, b) => severity(outcome(a).status) - severity(outcome(b).status)), 8),
  !cells.length && soft("For a whole traceback, use ", h("code", null, "qfsdp-matrix explain --error FILE"), "."));

const anyOf = (values) => [["", "any"], ...values.map((value) => [value, value])];

// `make` is called only on a click, since a script is long.
function copyButton(label, make) {
  const said = h("span", { role: "status" });
  const copy = async () => {
    const text = make();
    try {
      await navigator.clipboard.writeText(text);
      said.replaceChildren(" Copied.");
    } catch {
      said.replaceChildren(" The browser refused; copy it from here:", h("pre", null, text));
    }
  };
  return h("p", null, h("button", { type: "button", onclick: copy }, label), said);
}

function codeBlock(summary, index, button) {
  const details = h("details", null, h("summary", null, summary));
  details.addEventListener("toggle", () => details.append(h("pre", null, code(index)), copyButton(button, () => code(index))), { once: true });
  return details;
}

// Long lists are drawn a page at a time, so that a view opens at once. `tag` may be an element.
function paged(items, draw, tag = "div", size = 100) {
  const list = typeof tag === "string" ? h(tag) : tag;
  let drawn = 0;
  const more = h("button", { type: "button", onclick: () => extend() });
  const extend = () => {
    list.append(...items.slice(drawn, drawn + size).map(draw));
    drawn += size;
    more.textContent = `Show more (${items.length - drawn} left)`;
    more.hidden = drawn >= items.length;
  };
  extend();
  return [list, more];
}
