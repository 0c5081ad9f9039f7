// The first screen: what works for a purpose, in words that need no knowledge of the matrix.
const PURPOSES = new Map([["inference", "Inference"], ["lora", "LoRA"], ["training", "Training"]]);
const USE_NAMES = { inference: "inference", lora: "LoRA", training: "training", saving: "saving", adapters: "saving the adapters alone" };

const percent = (value) => `${Number((100 * value).toPrecision(2))}%`;
const statusFor = (each, use) => each?.answers[use]?.[0];
const setupName = (each) => `${each.backend} ${each.recipe}, ${each.fsdp.toUpperCase()}${each.order === "after" ? ", quantized after sharding" : ""}`;
const setupLink = (each) => link(each.setup, setupName(each));

function figures(each) {
  const memory = each.share && `${percent(each.share)} of float's memory${each.saves ? "" : ", so it saves none"}`;
  return [memory, each.error > 0 && `${percent(each.error)} error`].filter(Boolean).join("; ");
}

function purposeChoice(chosen) {
  return h("nav", { class: "purposes", "aria-label": "Purpose" }, [...PURPOSES].map(([purpose, name]) =>
    h("a", { href: changed({ for: purpose }), "aria-current": purpose === chosen && "true" }, name)));
}

// The one asked for or, in a small run, one that it has an answer to.
function chosenPurpose(all) {
  const told = (purpose) => all.some((each) => ![undefined, "untested"].includes(statusFor(each, purpose)));
  return PURPOSES.has(asked("for")) ? asked("for") : ["lora", "training", "inference"].find(told) ?? "inference";
}

// The scenario asked for, if this run has it.
function chosenScenario(scenarios) {
  const chosen = scenarios.includes(asked("scenario")) ? asked("scenario") : scenarios.find(isPlain) ?? scenarios[0];
  const note = asked("scenario") && chosen && chosen !== asked("scenario")
    && h("p", { class: "alarm" }, `This run has no cells in the scenario ${asked("scenario")}, so ${chosen} is shown.`);
  return [chosen, note];
}

function setupCard(each, ...rest) {
  return h("li", { class: "card" }, h("h3", null, setupLink(each)), rest);
}

function workingCard(each, without) {
  const saving = ["saving", "adapters"].filter((use) => each.answers[use] && (use === "saving" || statusFor(each, "saving") !== "pass"));
  return setupCard(each, h("p", null, figures(each)),
    h("p", null, saving.map((use) => [badge(statusFor(each, use), `${USE_NAMES[use]}: ${each.answers[use][1]}`), " "])),
    without && soft(without), each.silent && h("p", null, alarm(`${capital(each.silent)}.`)), each.caveats.map(caveat),
    each.code !== null && codeBlock("Code", each.code, "Copy the code"));
}

function answerView() {
  const { roles } = currentRun();
  const all = [...setups().values()].filter((each) => each.backend !== roles.control || asked("backend") === roles.control);
  const purpose = chosenPurpose(all);
  const uncured = (each) => each.scenario.split("+").filter((name) => name !== roles.cure).join("+") || roles.scenario;
  const scenarios = distinct(all, uncured).sort((a, b) => isPlain(b) - isPlain(a) || (b === roles.framework) - (a === roles.framework) || a.localeCompare(b));
  const [scenario, note] = chosenScenario(scenarios);
  const cells = filtered(ranCells());
  const matching = new Set(cells.map((cell) => cell.setup));
  const shown = all.filter((each) => each.answers[purpose] && uncured(each) === scenario && matching.has(each.setup) && each.fsdp === (asked("fsdp") || each.fsdp));
  const working = shown.filter((each) => statusFor(each, purpose) === "pass" && !each.wrongOnGpus);
  const wrongIn = (each) => [purpose, "saving"].filter((use) => statusFor(each, use) === "wrong");
  const wrong = shown.filter((each) => wrongIn(each).length || each.wrongOnGpus).sort((a, b) => (wrongIn(b)[0] === purpose) - (wrongIn(a)[0] === purpose));
  const failing = shown.filter((each) => !["pass", "wrong", "untested"].includes(statusFor(each, purpose)));
  const unsure = shown.filter((each) => statusFor(each, purpose) === "untested");
  const withoutCure = (each) => {
    const own = setups().get(`${each.setup}/${scenario}`);
    if (own?.wrongOnGpus) return `Without ${roles.cure}, it is ${own.silent}.`;
    const use = own && [purpose, "saving"].find((name) => statusFor(own, name) !== "pass");
    return use ? `Without ${roles.cure}, ${USE_NAMES[use]}: ${own.answers[use][1]}.` : own ? `It works without ${roles.cure} too.` : "";
  };
  const wrongCard = (each) => {
    const cured = setups().get(`${each.setup}/${each.cured}`);
    return setupCard(each, wrongIn(each).map((use) => h("p", null, badge("wrong", `${USE_NAMES[use]}: ${each.answers[use][1]}`))),
      each.wrongOnGpus && h("p", null, alarm(`${capital(each.silent)}.`)),
      cured && wrongIn(each).every((use) => statusFor(cured, use) === "pass") && soft(`${roles.cure} cures it.`));
  };
  const column = (id, title, text, own, card) => h("section", { id }, h("h2", null, `${title} (${own.length})`), soft(text),
    own.length ? paged(own, card, "ul", 6) : h("p", null, "None."));
  const rest = (title, own) => own.length > 0 && h("details", null, h("summary", null, `${title} (${own.length})`),
    h("ul", null, own.map((each) => h("li", null, setupLink(each), isCured(each) && ` with ${roles.cure}`, `: ${each.answers[purpose][1]}`))));
  const scenarioName = (name) => (isPlain(name) ? "torch's own calls" : name === roles.framework ? `transformers, peft and ${name}` : name);
  const [best] = working;
  return [
    h("h1", null, "What works under FSDP?"), purposeChoice(purpose),
    h("p", { id: "best", class: "lead", role: "status" },
      best ? [badge("pass", "Best"), " ", setupLink(best), isCured(best) && `, with ${roles.cure}`, `: ${figures(best)}. `, best.silent && alarm(`${capital(best.silent)}. `)]
        : unsure.length || !shown.length ? `Not established: this run shows nothing that works for ${USE_NAMES[purpose]}. ` : `Nothing here works for ${USE_NAMES[purpose]}. `,
      wrong.length > 0 && h("span", { class: "alarm line" }, `Silently wrong: ${plural(wrong.length, "set-up")}, below.`)),
    best?.caveats.map(caveat),
    h("div", { class: "filters" }, searchBox("QLoRA, bnb, an error"), backendChoice("Library"), choice("FSDP", "fsdp", anyOf(distinct(all, (each) => each.fsdp).sort())),
      scenarios.length > 0 && choice("Scenario", "scenario", scenarios.map((name) => [name, scenarioName(name)]), scenario)),
    note, foundCells(cells),
    h("div", { class: "columns" },
      column("works", "Works as it is", "Those that save memory and fail no check come first.", working.filter((each) => !isCured(each)), (each) => workingCard(each)),
      column("cured", `Works with ${roles.cure}`, `Call ${roles.cure}.prepare_(model) before you shard. The library still computes.`, working.filter(isCured), (each) => workingCard(each, withoutCure(each))),
      column("silent", "Silently wrong", "No error is raised, and the numbers or the checkpoint are wrong.", wrong, wrongCard)),
    rest("Raises an error, or is refused", failing), rest("Not established", unsure),
    soft("Every check of every recipe is in the ", link("matrix", "matrix"), "."),
  ];
}
