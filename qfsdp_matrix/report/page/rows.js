// Looks up the rows that Python built. tests/test_browser.py holds this to what `explain` gives.
const SPELLINGS = new Map(Object.entries(DATA.spellings).map(([text, index]) => [text, DATA.words[index]]));
const MARKS = DATA.marks.map(([word, kind], rank) => ({ word, kind, rank }));
const [NOT_RUN, WORKS] = MARKS.slice(-2);
const KINDS = distinct(MARKS, (mark) => mark.kind);

const ofKind = (words, ...kinds) => words.filter((word) => kinds.includes(word.kind));
const valuesOf = (words, kind) => [...new Set(ofKind(words, kind).flatMap((word) => word.values))];
const isOf = (word, recipe) => new RegExp(word.recipes).test(recipe);
const isRed = (mark) => Boolean(mark) && mark.rank < NOT_RUN.rank;
const worst = (marks) => marks.filter(Boolean).sort((a, b) => a.rank - b.rank)[0] ?? NOT_RUN;
const isFixed = (cell) => cell.scenario.split("+").includes(currentRun().roles.cure);

// The longest spelling that fits is taken.
function understand(text) {
  const [words, unknown, parts] = [new Set(), new Set(), []];
  for (const piece of text.slice(0, DATA.longestQuestion).split(/\s+/)) {
    const named = piece.split("-").length > 2 && DATA.words.find((word) => word.in_a_name && new RegExp(word.in_a_name, "i").test(piece));
    if (named) words.add(named);
    else parts.push(...(piece.match(/[\p{L}\p{N}]+/gu) ?? []));
  }
  const lower = [...parts, "$"].map((part) => part.toLowerCase());
  for (let at = 0, end; at < parts.length; at = Math.max(end, at + 1)) {
    end = Math.min(at + DATA.longestSpelling, lower.length);
    while (end > at && !SPELLINGS.has(lower.slice(at, end).join(""))) end -= 1;
    const word = SPELLINGS.get(lower.slice(at, end).join(""));
    const isDenied = ["no", "without"].includes(lower[at - 1]) || lower[end] === "false";
    if (!word && !/^\d+$/.test(parts[at])) unknown.add(parts[at]);
    if (word && word.kind !== "filler" && !isDenied) words.add(word);
  }
  return { words: [...words], unknown: [...unknown] };
}

// Those that fit all the words or, if none does, those that fit any.
function meeting(items, words, fits) {
  const every = items.filter((item) => words.every((word) => fits(word, item)));
  return every.length ? every : items.filter((item) => words.some((word) => fits(word, item)));
}

const fittingRecipes = (words, names) => meeting(meeting(names, ofKind(words, "library"), isOf), ofKind(words, "format"), isOf);

// Python's row if it has one. Otherwise the red marks of the simpler rows, and nothing green.
function rowFor(format, fsdp, way, options) {
  const simpler = format.rows.filter((row) => row.fsdp === fsdp && ["plain", way].includes(row.way) && row.options.every((name) => options.includes(name)));
  const own = simpler.find((row) => row.way === way && row.options.length === options.length);
  const unpack = (mark) => mark && { ...MARKS[mark[0]], cell: CELLS[mark[1]], seenIn: mark[2] };
  const kept = (half) => DATA.columns.map((_, i) => {
    const red = (rows) => worst(rows.map((row) => row[half][i] && { ...unpack(row[half][i]), seenIn: row[half][i][2] ?? how(row) }).filter(isRed));
    const applies = format.rows.some((row) => row[half][i]) && !(half === "fixed" && options.includes("after"));
    return applies ? [red(simpler.filter((row) => row.way === way)), red(simpler)].find(isRed) ?? NOT_RUN : null;
  });
  const [marks, fixed] = ["marks", "fixed"].map((half) => own?.[half].map(unpack) ?? kept(half));
  const [advice, worse, limits] = ["advice", "worse", "limits"].map((name) => DATA.texts[own?.[name]] ?? []);
  return { format, fsdp, way, options, marks, fixed, advice, worse, limits };
}

const how = ({ way, options }) => scenarioName(way) + (options.length ? `, with ${options.map(scenarioName).join(" and ")}` : "");
const rowOf = (cell) => rowFor(currentRun().formats.find((format) => format.recipe === cell.name), cell.fsdp, cell.way, cell.options);
const marksOf = (cell) => rowOf(cell)[isFixed(cell) ? "fixed" : "marks"];

// The rows that fit, the most used first, and what was named that no row is of.
function fittingRows({ words, unknown }) {
  const { formats, roles } = currentRun();
  const named = ofKind(words, "library", "format");
  const ran = formats.filter((format) => !format.recipe.startsWith(`${roles.control}/`) || named.some((word) => word.say === roles.control));
  const recipes = fittingRecipes(words, ran.map((format) => format.recipe));
  const weights = words.map((word) => word.weights).filter(Boolean);
  const fitting = ran.filter((format) => recipes.includes(format.recipe) && (!weights.length || weights.includes(format.weights)));
  const missing = [
    ...ofKind(words, "untested"),
    ...named.filter((word) => !fitting.some((format) => isOf(word, format.recipe))),
    ...ofKind(words, "way").filter((word) => !formats.some((format) => format.rows.some((row) => word.values.includes(row.way)))),
  ].map((word) => word.say);
  const untested = missing.length || named.length ? missing : unknown;
  const ways = meeting(valuesOf(words, "way"), ofKind(words, "way"), (word, way) => word.values.includes(way));
  const versions = ["fsdp2", "fsdp1"].filter((fsdp) => !ofKind(words, "fsdp").length || valuesOf(words, "fsdp").includes(fsdp));
  const rows = (untested.length ? [] : fitting).flatMap((format) => versions.flatMap((fsdp) => DATA.ways
    .filter((way) => (ways.length ? ways.includes(way) : format.rows.some((row) => row.fsdp === fsdp && row.way === way)))
    .map((way) => rowFor(format, fsdp, way, valuesOf(words, "option")))));
  return { rows, untested };
}

// The same, the worst first, with the counts for the headline.
function reply({ words, unknown }) {
  const { rows, untested } = words.length ? fittingRows({ words, unknown }) : { rows: [], untested: unknown };
  const uses = words.flatMap((word) => word.columns);
  const ofUses = (marks) => marks.filter((_, i) => !uses.length || ["shards", ...uses].includes(DATA.columns[i]));
  const kind = (row) => worst(ofUses(row.marks)).kind;
  rows.sort((a, b) => KINDS.indexOf(kind(a)) - KINDS.indexOf(kind(b)));
  const counts = new Map([...Map.groupBy(rows, kind)].map(([name, own]) => [name, own.length]));
  const redElsewhere = rows.filter((row) => kind(row) === WORKS.kind && isRed(worst(row.marks)));
  const fixable = rows.filter((row) => row.fixed.some(Boolean) && worst(row.marks).kind !== WORKS.kind);
  const [mended, untried] = [WORKS, NOT_RUN].map((mark) => fixable.filter((row) => worst(ofUses(row.fixed)).kind === mark.kind));
  const hasDoubts = unknown.length || words.some((word) => word.untried) || counts.size > 1 || redElsewhere.length;
  let verdict = hasDoubts ? "depends" : "works";
  if (rows.every((row) => kind(row) === NOT_RUN.kind)) {
    const isPartlyRun = rows.some((row) => ofUses(row.marks).slice(1).some((mark) => mark?.kind === WORKS.kind));
    verdict = isPartlyRun ? "depends" : "not_tested";
  } else if (!counts.has(WORKS.kind)) verdict = "fails";
  return { rows, untested, verdict, counts, redElsewhere, mended, untried, ofUses };
}
