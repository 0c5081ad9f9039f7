// Memory and quantization error, as bar charts that are also tables.
function plot(title, text, rows, { position, label, marks }) {
  if (!rows.length) return [h("h2", null, title), h("p", null, "This run has no figures for it.")];
  const at = (value) => `${Math.max(0.5, Math.min(100, 100 * position(value)))}%`;
  return [h("h2", null, title), soft(text), h("table", { class: "plot", "aria-label": title }, h("tbody", null,
    rows.sort((a, b) => a.value - b.value).map(({ cell, name, value }) => h("tr", null,
      h("th", { scope: "row" }, link(cell.id, name), outcome(cell).status !== "pass" && [" ", badge(outcome(cell).status)]),
      h("td", { class: "value" }, label(value)),
      h("td", null, h("div", { class: "track", "aria-hidden": "true" },
        h("i", { style: `width:${at(value)}` }), marks.map((mark) => h("b", { style: `left:${at(mark)}` }))))))))];
}

function memoryView() {
  const setups = SETUPS.map((setup) => setup.join("/")).sort((a, b) => (b === "fsdp2/before") - (a === "fsdp2/before"));
  const setup = place.query.get("setup") ?? setups[0];
  const base = ranCells().filter((cell) => isPlain(cell.scenario) && searchMatches(cell.name));
  const metric = (cell, name) => outcome(cell).metrics?.[name];
  const ratios = (name) => base.filter((cell) => cell.setup.endsWith(setup) && metric(cell, `float_${name}`))
    .map((cell) => ({ cell, name: cell.name, value: metric(cell, name) / metric(cell, `float_${name}`) }));
  const linear = (rows) => {
    const most = Math.max(1.1, ...rows.map((row) => row.value));
    return { position: (value) => value / most, label: (value) => `${value.toFixed(2)}×`, marks: [1] };
  };
  const held = ratios("bytes_per_rank"), gathered = ratios("bytes_gathered");
  const errors = [...groupBy(base.filter((cell) => metric(cell, "quantization_error")), (cell) => cell.name)].map(([name, own]) => {
    const cell = own.find((one) => outcome(one).status === "pass") ?? own[0];
    return { cell, name, value: metric(cell, "quantization_error") };
  });
  return [
    h("h1", null, "Memory and quantization error"),
    h("div", { class: "filters" }, searchBox("nf4"), choice("Set-up", "setup", setups.map((name) => [name, name]))),
    plot("Bytes held by a rank", "Against the float model, sharded the same way (the dashed line). Scales, caches and LoRA adapters count.", held, linear(held)),
    plot("Bytes gathered in a forward pass", "Against the float model (the dashed line).", gathered, linear(gathered)),
    plot("Error against the float model", "Relative L2 distance of the unsharded model's output, with no retraining. The scale is logarithmic, with lines at 0.1%, 1% and 10%.",
      errors, { position: (value) => (Math.log10(value) + 4) / 4, label: (value) => `${(100 * value).toPrecision(2)}%`, marks: [1e-3, 1e-2, 1e-1] }),
  ];
}
