// What each format holds, as sorted bars, with its error beside it.
function memoryView() {
  const matching = new Map(filtered(ranCells()).map((cell) => [cell.case, cell]));
  const all = currentRun().memory;
  const shown = all.filter((bar) => matching.has(bar.case));
  const inBits = all.every((bar) => bar.bits);
  const size = (bar) => (inBits ? bar.bits : bar.bytes);
  const most = Math.max(...all.map(size));
  const row = (bar) => {
    const cell = matching.get(bar.case);
    return [
      link(bar.case, bar.name),
      [h("b", { style: `width:${(75 * size(bar)) / most}%` }), inBits ? bar.bits.toFixed(1) : bar.bytes.toLocaleString("en")],
      bar.error === null ? "not measured" : percent(bar.error),
      [markBadge(worst(marksOf(cell))), h("span", { class: "soft" }, ` ${cell.fsdp.toUpperCase()}${isFixed(cell) ? ", with fix" : ""}`)],
    ];
  };
  return [
    h("h1", null, "Memory and error"),
    soft(inBits ? "Bits are all that the ranks hold, with scales, float layers and LoRA adapters, for each parameter of the small test model. In float32 that is 32. " : "",
      "The error is the distance of the quantized model's output from the float model's, relative to that output, in the L2 norm. It is no measure of a trained model's accuracy."),
    h("div", { class: "filters" }, searchBox("nf4"), backendChoice()),
    shown.length ? table("Memory and error", "bars", ["Format", inBits ? "Bits for each weight" : "Bytes on a rank", "Error of the output", "Measured in"], shown.sort((a, b) => size(a) - size(b)).map(row))
      : h("p", null, all.length ? "No format with figures matches." : "The figures come from the check memory, which did not finish for any format in this run."),
  ];
}
