// Applies the table of words to a question, as analysis/questions.py does. A test compares the two.
const SPELLINGS = new Map(Object.entries(DATA.spellings));
const RECIPES = new Map(DATA.recipes);
const LONGEST_SPELLING = 7;

function wordsIn(text) {
  const parts = [...(text.match(/[\p{L}\p{N}]+/gu) ?? []), "$"];
  const spelt = (from, to) => DATA.words[SPELLINGS.get(parts.slice(from, to).join("").toLowerCase())];
  const [found, aside] = [new Set(), new Set()];
  for (let at = 0; at < parts.length - 1;) {
    let end = Math.min(at + LONGEST_SPELLING, parts.length);
    while (end > at && !spelt(at, end)) end -= 1;
    if (end === at) {
      if (!/^[0-9]+$/.test(parts[at])) aside.add(parts[at]);
      at += 1;
      continue;
    }
    const word = spelt(at, end);
    const denied = ["scenario", "untested"].includes(word.kind) && /^(no|without)$/i.test(parts[at - 1]);
    if (word.kind !== "filler" && !denied) found.add(word);
    at = end;
  }
  return [[...found], [...aside]];
}

function understand(text) {
  const { roles } = currentRun();
  const [words, aside] = wordsIn(text.slice(0, DATA.longestQuestion));
  const ofKind = (kind) => words.filter((word) => word.kind === kind);
  const values = (kind) => distinct(ofKind(kind), (word) => word.value);
  let recipes = [...RECIPES.keys()];
  for (const kind of ["library", "format"]) {
    const fits = (name) => (word) => new RegExp(word.recipes).test(name);
    const both = recipes.filter((name) => ofKind(kind).every(fits(name)));
    recipes = both.length ? both : recipes.filter((name) => ofKind(kind).some(fits(name)));
  }
  const libraries = ["", ...ofKind("library").map((word) => word.say)];
  const named = words.filter((word) => word.kind === "untested" || !libraries.includes(word.only_with));
  const untested = named.length ? named.map((word) => word.say) : ofKind("format").length ? [] : aside;
  let scenarios = values("scenario").filter((name) => name !== roles.cure);
  if (ofKind("scenario").some((word) => word.framework)) scenarios = [...new Set([roles.framework, ...scenarios])];
  scenarios = scenarios.filter((name) => !words.some((word) => word.includes === name));
  if (!scenarios.length) scenarios = words.some((word) => word.framework) ? [roles.framework, roles.scenario] : [roles.scenario];
  return { words, aside, recipes, untested, scenarios, ofKind, values, purposes: words.map((word) => word.purpose).filter(Boolean) };
}
