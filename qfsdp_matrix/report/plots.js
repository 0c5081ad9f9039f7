// Memory against quantization error: one plot, and the same as a table.
const LEAST_ERROR = 1e-3;

// Wrong anywhere is not shown as plain working.
const markOf = (each, purpose) => (statusFor(each, purpose) === "pass" && each.silent ? "warned" : statusFor(each, purpose));
const shortName = (each) => `${each.name}${isCured(each) ? ` + ${currentRun().roles.cure}` : ""}`;

function scatter(points, purposeOf) {
  const most = Math.max(1.1, ...points.map((each) => each.share * 1.05));
  const x = (share) => (100 * share) / most;
  const y = (error) => (100 * Math.log10(Math.min(Math.max(error, LEAST_ERROR), 1) / LEAST_ERROR)) / -Math.log10(LEAST_ERROR);
  const labelled = [];
  const dot = (each) => {
    const [left, bottom] = [x(each.share), y(each.error)];
    const inTheWay = (other) => other.share > each.share && x(other.share) - left < 16 && Math.abs(y(other.error) - bottom) < 4;
    const free = left < 85 && !points.some(inTheWay) && !labelled.some(([a, b]) => Math.abs(a - left) < 16 && Math.abs(b - bottom) < 4);
    if (free) labelled.push([left, bottom]);
    const mark = markOf(each, purposeOf(each));
    return h("span", { class: `dot ${mark}-dot`, style: `left:${left}%;bottom:${bottom}%`, title: `${shortName(each)}: ${figures(each)}` },
      mark === "warned" ? "!" : STATUSES[mark][0], free && h("small", null, each.name));
  };
  const shares = [0, 0.25, 0.5, 0.75, 1, 2, 3].filter((share) => share <= most && (most < 2 || share % 1 === 0));
  return h("div", { class: "scatter", role: "img", "aria-label": "Memory against error. The table below has the same figures." },
    shares.map((share) => h("b", { style: `left:${x(share)}%` }, h("small", null, percent(share)))),
    [1e-3, 1e-2, 1e-1, 1].map((error) => h("i", { style: `bottom:${y(error)}%` }, h("small", null, percent(error)))),
    points.map(dot));
}

function memoryView() {
  const { roles } = currentRun();
  const measured = [...setups().values()].filter((each) => each.share || each.error);
  const kind = (each) => `${each.fsdp}/${each.order}`;
  const kinds = distinct(measured, kind).sort((a, b) => (b === "fsdp2/before") - (a === "fsdp2/before") || a.localeCompare(b));
  const chosen = kinds.includes(asked("setup")) ? asked("setup") : kinds[0];
  const ofKind = measured.filter((each) => kind(each) === chosen);
  const scenarios = distinct(ofKind, (each) => each.scenario);
  const [scenario, note] = chosenScenario(scenarios);
  const matching = new Set(filtered(ranCells()).map((cell) => cell.setup));
  const cured = (each) => isPlain(scenario) && each.scenario === roles.cure;
  const purposeOf = (each) => asked("for") || ["lora", "training"].find((purpose) => each.answers[purpose]);
  const shown = ofKind.filter((each) => (each.scenario === scenario || cured(each)) && matching.has(each.setup) && each.answers[purposeOf(each)]);
  const points = shown.filter((each) => each.share && each.error !== null);
  const row = (each) => [link(each.setup, shortName(each)), each.share ? percent(each.share) : "not measured", each.error === null ? "not measured" : percent(each.error),
    [badge(statusFor(each, purposeOf(each)), USE_NAMES[purposeOf(each)]), " ", alarm(each.silent), each.caveats.map(caveat)]];
  return [
    h("h1", null, "Memory against error"),
    h("div", { class: "filters" }, searchBox("nf4"), backendChoice(), kinds.length > 0 && [choice("Set-up", "setup", kinds.map((name) => [name, name]), chosen),
      choice("Scenario", "scenario", scenarios.map((name) => [name, name]), scenario)], choice("For", "for", [["", "LoRA or training"], ...PURPOSES])),
    note, points.length > 0 && [
      soft("Across: the bytes that a rank holds, against the float model sharded alike. Up: the output's distance from the float model's, on a logarithmic scale. Lower left is better. ✓ works; ! works, but is silently wrong elsewhere; ≠ is silently wrong; ✕ fails; ? is not established."),
      scatter(points, purposeOf)],
    shown.length ? table("Memory and error", "figures", ["Recipe", "Memory", "Error", "Works for"], shown.map(row))
      : h("p", null, measured.length ? "No recipe with figures matches." : "The figures come from the checks memory and forward, and neither finished in this run."),
  ];
}
