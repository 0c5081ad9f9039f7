// Memory against quantization error: a plot of what works, and a table of everything.
const LEAST_ERROR = 1e-3;
const shortName = (each) => `${RECIPES.get(each.name)}${isCured(each) ? `, with ${currentRun().roles.cure}` : ""}`;

// Those that no other beats in memory without more error, the smallest first. A hair's gain does not count.
function bestTradeOffs(points) {
  const best = [];
  for (const each of [...points].sort((a, b) => a.share.toFixed(2) - b.share.toFixed(2) || a.error - b.error)) {
    if (!best.length || each.error < 0.9 * best.at(-1).error) best.push(each);
  }
  return best;
}

function scatter(points) {
  const best = bestTradeOffs(points);
  const most = Math.max(...points.map((each) => each.share)) * 1.1;
  const x = (share) => (100 * share) / most;
  const y = (error) => (100 * Math.log10(Math.min(Math.max(error, LEAST_ERROR), 1) / LEAST_ERROR)) / -Math.log10(LEAST_ERROR);
  const dot = (each) => {
    const [number, said] = [best.indexOf(each) + 1, `${shortName(each)}: ${figures(each)}`];
    const [kind, symbol] = each.elsewhere ? ["warned", "!"] : isCured(each) ? ["cured", "+"] : ["pass", "✓"];
    // The table has the same links, at a size for fingers and in an order for the keyboard.
    return h("a", { class: `dot ${kind}-dot ${number ? "best" : ""}`, style: `left:${x(each.share)}%;bottom:${y(each.error)}%`, href: address(each.setup), title: said, tabindex: -1 },
      symbol, number > 0 && h("small", null, number));
  };
  const step = most > 0.6 ? 0.25 : 0.1;
  const shares = Array.from({ length: Math.floor(most / step) + 1 }, (_, i) => i * step);
  return [
    h("p", { class: "axis" }, "↑ Error: the output's distance from the float model's"),
    h("div", { class: "scatter", "aria-hidden": "true" },
      shares.map((share) => h("b", { style: `left:${x(share)}%` }, h("small", null, percent(share)))),
      [1e-3, 1e-2, 1e-1, 1].map((error) => h("i", { style: `bottom:${y(error)}%` }, h("small", null, percent(error)))),
      points.map(dot)),
    h("p", { class: "axis across" }, "Memory: a rank's bytes, against the float model's →"),
    soft(`Lower left is better. ✓ works as it is; + needs ${currentRun().roles.cure}; ! works, but is silently wrong elsewhere. What fails is only in the table.`),
    h("h2", null, "The best trade-offs"),
    h("ol", { id: "trade-offs" }, best.map((each) => h("li", null, link(each.setup, shortName(each)), `: ${figures(each)}. `, each.elsewhere && alarm(`It is ${each.elsewhere}.`)))),
  ];
}

function memoryView() {
  const { roles } = currentRun();
  const measured = [...setups().values()].filter((each) => each.share || each.error);
  const kind = (each) => `${each.fsdp}/${each.order}`;
  const kindName = (name) => name.toUpperCase().replace("/BEFORE", ", quantized first").replace("/AFTER", ", sharded first");
  const kinds = distinct(measured, kind).sort((a, b) => (b === "fsdp2/before") - (a === "fsdp2/before") || a.localeCompare(b));
  const chosen = kinds.includes(asked("setup")) ? asked("setup") : kinds[0];
  const ofKind = measured.filter((each) => kind(each) === chosen);
  const scenarios = distinct(ofKind, (each) => each.scenario);
  const [chosenOnes, note] = chosenScenarios(scenarios);
  const scenario = chosenOnes.at(-1);
  const matching = new Set(filtered(ranCells()).map((cell) => cell.setup));
  const cured = (each) => isPlain(scenario) && each.scenario === roles.cure;
  const purposeOf = (each) => asked("for") || ["lora", "training"].find((purpose) => each.answers[purpose]);
  const shown = ofKind.filter((each) => (each.scenario === scenario || cured(each)) && matching.has(each.setup) && each.answers[purposeOf(each)]);
  const working = shown.filter((each) => each.share && each.error !== null && statusFor(each, purposeOf(each)) === "pass" && !each.faults.length);
  // One dot for each format, and one that needs no cure if there is one.
  const points = [...Map.groupBy(working, (each) => each.name).values()].map((own) => own.find((each) => !isCured(each)) ?? own[0]);
  const row = (each) => [link(each.setup, shortName(each)), each.share ? percent(each.share) : "not measured", each.error === null ? "not measured" : percent(each.error),
    [badge(statusFor(each, purposeOf(each)), USE_NAMES[purposeOf(each)]), " ", alarm(each.silent), each.caveats.map(caveat)]];
  return [
    h("h1", null, "Memory against error"),
    h("div", { class: "filters" }, searchBox("nf4"), backendChoice(), kinds.length > 0 && [choice("Set-up", "setup", kinds.map((name) => [name, kindName(name)]), chosen),
      choice("Scenario", "scenario", scenarioOptions(scenarios), scenario)], choice("For", "for", [["", "LoRA or training"], ...PURPOSES])),
    note, points.length > 0 && scatter(points),
    shown.length ? table("Memory and error", "figures", ["Format", "Memory", "Error", "Works for"], shown.map(row))
      : h("p", null, measured.length ? "No format with figures matches." : "The figures come from the checks memory and forward, and neither finished in this run."),
  ];
}
