// The first screen: what works for a purpose, in words that need no knowledge of the matrix.
const PURPOSES = new Map([["inference", "Inference"], ["lora", "LoRA"], ["training", "Training"]]);
const USE_NAMES = { inference: "inference", lora: "LoRA", training: "training", saving: "saving", adapters: "saving adapters" };

const percent = (value) => `${Number((100 * value).toPrecision(value < 0.1 ? 2 : 3))}%`;
const statusFor = (each, use) => each?.answers[use]?.[0];
const scenarioName = (name) => DATA.scenarios[name] ?? name;
const scenarioOptions = (names) => names.map((name) => [name, scenarioName(name)]);
const uncured = (each) => each.scenario.split("+").filter((name) => name !== currentRun().roles.cure).join("+") || currentRun().roles.scenario;
const useBadge = (each, use) => badge(statusFor(each, use), `${USE_NAMES[use]}: ${each.answers[use][1]}`);

function setupLink(each) {
  const late = each.order === "after" ? ", quantized once it is sharded" : "";
  const where = isPlain(each.scenario) ? "" : `, with ${scenarioName(each.scenario)}`;
  return link(each.setup, `${RECIPES.get(each.name)}, under ${each.fsdp.toUpperCase()}${late}${where}`);
}

function figures(each) {
  const memory = each.share && `${percent(each.share)} of float's memory${each.saves ? "" : ", so it saves none"}`;
  return [memory, each.error > 0 && `${percent(each.error)} error`].filter(Boolean).join("; ");
}

function purposeChoice(chosen) {
  return h("nav", { class: "purposes", "aria-label": "Purpose" }, [...PURPOSES].map(([purpose, name]) =>
    h("a", { href: changed({ for: purpose }), "aria-current": purpose === chosen && "true" }, name)));
}

// The one asked for or else one that these set-ups have an answer to.
function chosenPurpose(all) {
  const told = (purpose) => all.some((each) => ![undefined, "untested"].includes(statusFor(each, purpose)));
  return [asked("for"), ...question().purposes].find((name) => PURPOSES.has(name)) ?? ["lora", "training", "inference"].find(told) ?? "inference";
}

// The scenarios that the menu or the words ask for, as far as this run has them, and a note on the rest.
function chosenScenarios(scenarios) {
  const wanted = asked("scenario") ? [asked("scenario")] : question().scenarios;
  const together = [...wanted].sort().join("+");
  if (scenarios.includes(together)) return [[together]];
  const found = wanted.filter((name) => scenarios.includes(name));
  const chosen = found.length ? found : [scenarios.find(isPlain) ?? scenarios[0]].filter(Boolean);
  const missing = wanted.filter((name) => !found.includes(name) && !isPlain(name));
  const names = (own) => own.map(scenarioName).join(" or ");
  return [chosen, missing.length > 0 && chosen.length > 0
    && h("p", { class: "alarm" }, `This run did not try it with ${names(missing)}. What is shown is with ${names(chosen)}.`)];
}

function setupCard(each, ...rest) {
  const alsoWrong = each.elsewhere && h("p", null, alarm(`It is ${each.faults.length ? "also " : ""}${each.elsewhere}.`));
  return h("li", { class: "card" }, h("h3", null, setupLink(each)), rest, alsoWrong);
}

function workingCard(each, purpose) {
  const saving = ["saving", "adapters"].filter((use) => each.answers[use] && (use === "saving" || statusFor(each, "saving") !== "pass"));
  const script = each.scripts[purpose];
  return setupCard(each, h("p", null, figures(each)), h("p", null, saving.map((use) => [useBadge(each, use), " "])), each.caveats.map(caveat),
    script !== undefined && codeBlock("A script for transformers", script, "Copy the script"),
    each.code !== null && codeBlock("The lines that were tested", each.code, "Copy the code"));
}

function wrongCard(each, purpose) {
  const cured = setups().get(`${each.setup}/${each.cured}`);
  const isMended = cured && !cured.faults.length && statusFor(cured, purpose) === "pass";
  return setupCard(each, h("p", null, [purpose, "saving", "adapters"].filter((use) => each.answers[use]).map((use) => [useBadge(each, use), " "])),
    each.faults.map(([why, advice]) => [h("p", null, why), !isMended && advice && soft(advice)]),
    isMended && soft(`${currentRun().roles.cure} cures it.`));
}

function understanding() {
  const { words, aside } = question();
  return asked("q").trim() && [
    h("p", { id: "understood", class: "soft" }, `Understood as: ${words.map((word) => word.say).join(", ") || "nothing"}.`, aside.length > 0 && ` Set aside: ${some(aside, 8)}.`),
    words.filter((word) => word.remark).map((word) => soft(word.remark))];
}

function leadingLine(shown, working, wrong, purpose) {
  const [best] = working;
  const [least] = wrong.filter((each) => statusFor(each, purpose) === "pass").sort((a, b) => a.harm - b.harm);
  if (best) return [badge("pass", "Best"), " ", setupLink(best), `: ${figures(best)}. `, best.elsewhere && alarm(`It is ${best.elsewhere}. `)];
  if (least) return [badge("wrong", "Silently wrong"), ` ${least.faults[0][0]} The least harmful is `, setupLink(least), "."];
  if (shown.some((each) => statusFor(each, purpose) === "untested")) return `Not established: this run shows nothing that works for ${USE_NAMES[purpose]}. `;
  return `Nothing here works for ${USE_NAMES[purpose]}. `;
}

function verdict(shown, purpose) {
  const { cure } = currentRun().roles;
  const order = [...RECIPES.keys()];
  const wrong = shown.filter((each) => each.faults.length);
  const sound = shown.filter((each) => !each.faults.length);
  const working = sound.filter((each) => statusFor(each, purpose) === "pass");
  const unsure = sound.filter((each) => statusFor(each, purpose) === "untested");
  const failing = sound.filter((each) => !working.includes(each) && !unsure.includes(each));
  const lead = leadingLine(shown, working, wrong, purpose);
  const harm = (each) => (statusFor(each, purpose) === "pass" ? 0 : 1000) + each.harm;
  const mostUsedFirst = (a, b) => order.indexOf(a.name) - order.indexOf(b.name) || harm(b) - harm(a);
  wrong.sort(working.length ? mostUsedFirst : (a, b) => harm(a) - harm(b));
  const column = (id, title, text, own, card) => h("section", { id }, h("h2", null, `${title} (${own.length})`), soft(text),
    own.length ? paged(own, (each) => card(each, purpose), "ul", 6) : h("p", null, "None."));
  const rest = (title, own) => own.length > 0 && h("details", null, h("summary", null, `${title} (${own.length})`),
    h("ul", null, own.map((each) => h("li", null, setupLink(each), `. ${each.answers[purpose][2]}`))));
  const columns = [
    column("works", "Works as it is", "Those that save memory and fail no check come first.", working.filter((each) => !isCured(each)), workingCard),
    column("cured", `Works with ${cure}`, `Call ${cure}.prepare_(model), and then shard. The library still computes.`, working.filter(isCured), workingCard),
    column("silent", "Silently wrong", "No error is raised, and the numbers or the checkpoint are wrong.", wrong, wrongCard)];
  return [
    [h("p", { id: "best", class: "lead", role: "status" }, lead,
      wrong.length > 0 && h("span", { class: "alarm line" }, `Silently wrong: ${plural(wrong.length, "set-up")}, below.`)), working[0]?.caveats.map(caveat)],
    [h("div", { class: "columns" }, working.length ? columns : columns.reverse()), rest("Raises an error, or is refused", failing), rest("Not established", unsure)],
  ];
}

function noVerdict() {
  const { words, untested } = question();
  const text = words.length && untested.length ? `${some(untested)}: not tested, so there is no verdict.` : "Nothing in this run matches, so there is no verdict.";
  return [h("p", { id: "best", class: "lead", role: "status" }, text), soft("To check your own job: ", h("code", null, "qfsdp-matrix audit -- torchrun train.py"))];
}

function answerView() {
  const { roles } = currentRun();
  const { recipes, untested, values, words } = question();
  const all = [...setups().values()].filter((each) => each.backend !== roles.control || asked("backend") === roles.control);
  const scenarios = distinct(all, uncured).sort((a, b) => isPlain(b) - isPlain(a) || (b === roles.framework) - (a === roles.framework) || a.localeCompare(b));
  const generations = asked("fsdp") ? [asked("fsdp")] : values("fsdp");
  const fitting = all.filter((each) => recipes.includes(each.name) && each.backend === (asked("backend") || each.backend)
    && (!generations.length || generations.includes(each.fsdp)) && each.order === (values("order")[0] ?? each.order));
  const purpose = chosenPurpose(fitting);
  const [chosen, note] = chosenScenarios(distinct(fitting, uncured));
  const shown = fitting.filter((each) => each.answers[purpose] && chosen.includes(uncured(each)));
  const several = chosen[1] ? [["", chosen.map(scenarioName).join(" or ")]] : [];
  const error = pastedError();
  const isAnswered = !error && shown.length > 0 && !untested.length && (words.length > 0 || !asked("q").trim());
  const [lead, lists] = isAnswered ? verdict(shown, purpose) : [!error && noVerdict()];
  const wantsCells = !error && (!isAnswered || asked("q").includes("/") || values("check").length > 0);
  return [
    h("h1", null, "What works under FSDP?"), purposeChoice(purpose), lead,
    h("div", { class: "filters" }, searchBox("QLoRA, or an error"), backendChoice("Library"),
      choice("FSDP", "fsdp", [["", "any"], ...distinct(all, (each) => each.fsdp).sort().map((name) => [name, name.toUpperCase()])], generations[1] ? "" : generations[0]),
      scenarios.length > 0 && choice("Scenario", "scenario", [...several, ...scenarioOptions(scenarios)], chosen[1] ? "" : chosen[0])),
    error ?? understanding(), isAnswered && note, lists,
    wantsCells && foundCells(filtered(ranCells()).filter((cell) => !asked("fsdp") || cell.fsdp === asked("fsdp"))),
    soft("Every check of every format is in the ", link("matrix", "matrix"), "."),
  ];
}
