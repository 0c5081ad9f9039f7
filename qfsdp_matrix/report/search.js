// The search and the filters, which every view applies to cells in the same way.
const WORDS = new Map(Object.entries(DATA.words));
const plain = (word) => word.replace(/[^\p{L}\d]/gu, "");
const asked = (key) => place.query.get(key) || "";

// A word fits a cell's id, what people call a part of it, or what the cell said.
function searcher(run = currentRun()) {
  const typed = asked("q").toLowerCase().replace(/\[rank\d+\]:|^\s*#/g, " ").replace(/\b(\d) (?=bit)|\b(fsdp) (?=\d)/g, "$1$2");
  const all = typed.split(/\s+/).filter((word) => plain(word) && !DATA.fillers.includes(word));
  // In a pasted message, the sizes are the reader's own.
  const words = all.length > 3 ? all.filter((word) => !/^[^a-z]*$|^torch\.size\(/.test(word)) : all;
  const remember = (find, seen = new Map()) => (key) => seen.get(key) ?? seen.set(key, find(key)).get(key);
  const bits = (fits) => words.reduce((mask, word, i) => (fits(word) ? mask | (1n << BigInt(i)) : mask), 0n);
  const ofNames = remember((names) => bits((word) => names.split(/[/+]/).some((name) => WORDS.get(name)?.includes(plain(word)))));
  const ofResult = remember((result) => {
    const text = `${result.status} ${result.message ?? ""} ${noteOf(result)?.cause ?? ""} ${result.metrics?.missing ?? ""}`.toLowerCase();
    // A name such as int8 means the recipe, and not every message that has it.
    return bits((word) => (words.length > 2 || !isName(word)) && text.includes(word));
  });
  const isName = remember((word) => [...WORDS.values()].some((own) => own.includes(plain(word))));
  return (cell) => {
    if (!words.length) return true;
    const found = ofNames(cell.case) | ofNames(cell.check) | ofResult(outcome(cell, run));
    return words.every((word, i) => (found >> BigInt(i)) & 1n || cell.id.toLowerCase().includes(word));
  };
}

function filtered(cells) {
  const fits = searcher();
  const [backend, status] = [asked("backend"), asked("status")];
  return cells.filter((cell) => (!backend || cell.backend === backend) && (!status || outcome(cell).status === status) && fits(cell));
}
