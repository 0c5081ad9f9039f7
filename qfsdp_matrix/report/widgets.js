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
  return result ? badge(result.status, label, address(cell.id)) : unseen("not run");
}

function legend() {
  return h("div", { class: "legend" }, ["pass", "wrong", "error", "unsupported", "untested"].map(
    (status) => h("span", null, badge(status), " ", STATUSES[status][2])));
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
  return control(label, key, h("select", null,
    options.map(([value, text]) => h("option", { value, selected: value === chosen }, text))));
}

const searchBox = (hint) =>
  control("Search", "q", h("input", { type: "search", placeholder: hint, value: place.query.get("q") ?? "" }));

const anyOf = (values) => [["", "any"], ...values.map((value) => [value, value])];

function copyButton(label, text) {
  const said = h("span", { role: "status" });
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(text);
      said.replaceChildren(" Copied.");
    } catch {
      said.replaceChildren(" The browser refused; copy it from here:", h("pre", null, text));
    }
  };
  return h("p", null, h("button", { type: "button", onclick: copy }, label), said);
}

// Long lists are drawn a page at a time, so that a view opens at once.
function paged(items, draw, tag = "div", size = 100) {
  const list = h(tag);
  const more = h("button", { type: "button", onclick: () => extend() });
  const extend = () => {
    list.append(...items.slice(list.children.length, list.children.length + size).map(draw));
    more.textContent = `Show more (${items.length - list.children.length} left)`;
    more.hidden = list.children.length >= items.length;
  };
  extend();
  return [list, more];
}
