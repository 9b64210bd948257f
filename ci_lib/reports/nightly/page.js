// This script draws the list of tests. The address describes what is on screen, so every view can be linked to.
// Users' text only ever becomes text nodes.
"use strict";

const { causes, suites, texts } = JSON.parse(document.getElementById("data").textContent);
const [form, section, rows, about, more, chip] = ["filters", "tests", "rows", "about", "more", "chosen"].map((id) =>
  document.getElementById(id),
);
const summaryLinks = [...document.querySelectorAll("a")]; // the script's own links come later, and lead to logs
const ROWS_PER_PAGE = 100;
const COPIED_MS = 2000;
const WORDS = { F: "failed", E: "error", "?": "error", "~": "flaky", ".": "passed", x: "xfailed", s: "skipped", "=": "unchanged", q: "quarantined" };
const SIGNS = { failed: "✕", error: "!", flaky: "~", quarantined: "✕", passed: "✓", xfailed: "✓", skipped: "–", unchanged: "=" };
const MARKS_OF_FILTER = { all: Object.keys(WORDS).join(""), problems: "FE?", flaky: "~", skipped: "s", quarantined: "q" };

// The view has the form's fields, and these:
//   test, cause   narrow the list to one test or one cause, and are shown as a chip
//   of, open      are the suite and the test of the open row; an empty `open` keeps even a single row closed
//   at            is the cell that is open in that row, or NO_CELL
const NO_CELL = "-";
const NOTHING_OPEN = { of: undefined, open: undefined, at: undefined };
let view = {};

function updateView(changes) {
  view = Object.fromEntries(Object.entries({ ...view, ...changes }).filter(([, value]) => value !== undefined));
  history.replaceState(null, "", `#${new URLSearchParams(view)}`);
}

// Finding the tests. An entry is one test of a suite, with its outcome in each job.

function outcomesOf(suite, test, filter) {
  return suite.jobs.flatMap((job, index) => {
    const mark = suite.marks[test][index];
    if (mark === "-" || (filter.cell && job.cell !== filter.cell)) return [];
    const failure = job.failures[test];
    const message = texts[failure ? failure.message : job.skips[test]] ?? "";
    const has = (kind) => suite.findings[kind][test]?.cells.includes(job.cell) ?? false;
    return { cell: job.cell, mark, failure, message, note: texts[job.notes[test]] ?? "", has };
  });
}

function search(filter, isByNameOnly = false) {
  const words = (filter.text ?? "").trim().toLowerCase();
  const marks = MARKS_OF_FILTER[filter.show];
  const entries = [];
  for (const suite of suites.filter((suite) => !filter.suite || suite.name === filter.suite)) {
    suite.tests.forEach((name, test) => {
      if (filter.test && name !== filter.test) return;
      const isNamed = name.toLowerCase().includes(words);
      const outcomes = outcomesOf(suite, test, filter);
      const matching = outcomes.filter(
        (outcome) =>
          (marks ? marks.includes(outcome.mark) : outcome.has(filter.show)) &&
          (isNamed || (!isByNameOnly && outcome.message.toLowerCase().includes(words))) &&
          (!filter.cause || String(outcome.failure?.cause) === filter.cause),
      );
      if (!matching.length) return;
      const order = marks ? age(matching) : suite.findings[filter.show][test].place;
      entries.push({ suite: suite.name, name, outcomes, matching, order });
    });
  }
  return entries.sort((first, second) => first.order - second.order);
}

// New failures come first, then the others by how many runs they have lasted, and then the remaining tests.
function age(outcomes) {
  const ages = outcomes.map(({ mark, failure, has }) => {
    if (has("new")) return 0;
    if (mark === "?") return 1e6;
    return "FE".includes(mark) ? (failure.runs ?? 1e5) : 1e7;
  });
  return Math.min(...ages);
}

function isOpenRow(entry) {
  return view.of === entry.suite && view.open === entry.name;
}

// Drawing them.

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter(Boolean));
  return element;
}

function pill(word, text = word) {
  return make("span", `pill ${word}`, `${SIGNS[word]} ${text}`);
}

function newPill(outcomes) {
  return outcomes.some((outcome) => outcome.has("new")) && make("span", "pill failed", "new");
}

// The content is made when it is first opened.
function fold(className, summary, makeContent, isOpen, onToggle) {
  const element = make("details", className, make("summary", "", ...summary));
  const fill = () => {
    if (element.open && element.children.length === 1) element.append(make("div", "", ...makeContent()));
  };
  element.open = isOpen;
  fill();
  element.addEventListener("toggle", fill);
  // The toggle event comes late, and also when no reader has acted.
  element.firstChild.addEventListener("click", (event) => {
    event.preventDefault();
    element.open = !element.open;
    fill();
    onToggle?.(element);
  });
  return element;
}

function block(title, text) {
  return text ? [make("p", "quiet", ...title), make("pre", "", text)] : [];
}

function command(title, text) {
  return text ? [make("p", "quiet", title), make("div", "command", make("pre", "", text), make("button", "", "Copy"))] : [];
}

function logLink(path) {
  return Object.assign(make("a", "", path), { href: path.split("/").map(encodeURIComponent).join("/") });
}

function rankView([who, ...numbers], failure, isOpen) {
  const [fate, detail, output, log] = numbers.map((number) => texts[number]);
  const summary = [make("b", "", who), " ", make("span", "code", fate)];
  const logTitle = log ? ["Log: ", logLink(`${texts[failure.folder]}/${log}`)] : ["Log"];
  const content = [...block(["Traceback"], detail), ...block(logTitle, output)];
  return content.length ? fold("rank", summary, () => content, isOpen) : make("p", "rank", ...summary);
}

function bisectView(cause) {
  if (!cause) return [];
  if (texts[cause.bisect]) return command("To find the commit of this cause", texts[cause.bisect]);
  return [make("p", "quiet", `No bisect command: ${texts[cause.whyNoBisect]}.`)];
}

function failureView(failure) {
  const bisect = bisectView(causes[failure.cause]);
  if (!failure.ranks) return [make("p", "quiet", "There was no room for this traceback. It is in the job's junit.xml."), ...bisect];
  return [
    ...block(["Collectives"], texts[failure.calls]),
    ...failure.hints.map((hint) => make("p", "notice", texts[hint])),
    ...failure.ranks.map((rank, index) => rankView(rank, failure, index === 0)),
    texts[failure.where] && make("p", "quiet", `It ran on ${texts[failure.where]}.`),
    ...command("To reproduce", texts[failure.rerun]),
    ...bisect,
  ];
}

function cellToOpen(entry) {
  if ("at" in view && (isOpenRow(entry) || view.test === entry.name)) return view.at;
  const failed = [...entry.matching, ...entry.outcomes].filter((outcome) => outcome.failure);
  return (entry.matching.find((outcome) => outcome.has("new")) ?? failed[0])?.cell;
}

// The chart of a training run that has parted from its reference is repeated beside its failure.
function chartView(entry, cell) {
  const figure = [...document.querySelectorAll("#training figure")].find(
    ({ dataset }) => dataset.suite === entry.suite && dataset.test === entry.name && JSON.parse(dataset.cells).includes(cell),
  );
  return figure?.querySelector(".parted") && figure.cloneNode(true);
}

function failedOutcomeView(entry, outcome, isOpen) {
  const summary = [
    outcome.mark === "?" ? pill("error", "no result") : pill(WORDS[outcome.mark]), " ", newPill([outcome]), " ",
    make("b", "", outcome.cell), " ",
    outcome.mark === "~" && "passed on a retry; the attempt before it failed: ",
    make("span", "code", outcome.message), make("span", "quiet", outcome.note),
  ];
  const content = () => [chartView(entry, outcome.cell), ...failureView(outcome.failure)];
  const element = fold("outcome", summary, content, isOpen, pointAddressAt);
  element.dataset.cell = outcome.cell;
  return element;
}

// Cells with the same outcome share a line, and those with a note come first.
function otherOutcomesView(outcomes) {
  const groups = new Map();
  for (const { cell, mark, note, message, has } of outcomes) {
    const words = has("fixed") ? "fixed in" : message;
    const key = JSON.stringify([mark, words, note]);
    if (!groups.has(key)) groups.set(key, { mark, words, note, cells: [] });
    groups.get(key).cells.push(cell);
  }
  return [...groups.values()]
    .sort((first, second) => !first.note - !second.note)
    .map(({ mark, words, note, cells }) =>
      make("p", "", pill(WORDS[mark]), " ", words, " ", make("span", "quiet", cells.join(", ")), " ", note),
    );
}

function rowView(entry, isOpen) {
  const { outcomes } = entry;
  const pills = Object.keys(SIGNS).map((word) => {
    const count = outcomes.filter((outcome) => WORDS[outcome.mark] === word).length;
    return count && pill(word, outcomes.length > 1 ? `${count} ${word}` : word);
  });
  const summary = [
    make("span", "code", entry.name), " ", make("span", "quiet", entry.suite), make("span", "pills", newPill(outcomes), ...pills),
  ];
  const content = () => {
    const openCell = cellToOpen(entry);
    const failed = outcomes.filter((outcome) => outcome.failure);
    // The open failure stands next to the test's name, so that a small screen shows both.
    failed.sort((first, second) => (second.cell === openCell) - (first.cell === openCell));
    return [
      ...failed.map((outcome) => failedOutcomeView(entry, outcome, outcome.cell === openCell)),
      ...otherOutcomesView(outcomes.filter((outcome) => !outcome.failure)),
    ];
  };
  const element = fold("test", summary, content, isOpen, pointAddressAt);
  Object.assign(element.dataset, { suite: entry.suite, test: entry.name });
  return element;
}

// The address names what the reader has just opened, or else something that is still open.
function pointAddressAt(toggled) {
  const row = toggled.closest(".test[open]") ?? rows.querySelector(".test[open]");
  if (!row) return updateView({ ...NOTHING_OPEN, open: "" });
  const outcome = toggled.matches(".outcome[open]") ? toggled : row.querySelector(".outcome[open]");
  updateView({ of: row.dataset.suite, open: row.dataset.test, at: outcome?.dataset.cell ?? NO_CELL });
}

// A name that the filters hide is still found.
function findEntries() {
  const entries = search(view);
  if (entries.length || !view.text?.trim()) return { entries, isOutsideFilters: false };
  const byName = search({ text: view.text, show: "all" }, true);
  return { entries: byName, isOutsideFilters: byName.length > 0 };
}

function statusLine(shown, total, isOutsideFilters) {
  const count = `${shown < total ? `${shown} of ` : ""}${total} test${total === 1 ? "" : "s"}`;
  if (isOutsideFilters) return `${count} with this name, outside the filters`;
  const jobs = suites.find((suite) => suite.name === view.suite)?.jobs ?? [];
  const job = jobs.find((job) => (view.cell ? job.cell === view.cell : jobs.length === 1));
  return [count, ...(job?.about ?? [])].join(" · ");
}

function draw({ entries, isOutsideFilters }) {
  for (const field of form.elements) field.value = view[field.name] ?? "";
  chip.hidden = !view.test && !view.cause;
  chip.textContent = `✕ Only ${view.test ?? texts[causes[view.cause]?.message] ?? "a cause that this report lacks"}`;
  const notRun = suites.filter(
    (suite) => view.show === "nowhere" && suite.notRun !== null && (!view.suite || view.suite === suite.name),
  );
  rows.replaceChildren(
    ...notRun.map((suite) => make("p", "suite-not-run", make("b", "", suite.name), " ran no test: ", texts[suite.notRun])),
  );
  const opensByItself = entries.length === 1 && !("open" in view);
  let shown = 0;
  const showMore = () => {
    const page = entries.slice(shown, shown + ROWS_PER_PAGE);
    rows.append(...page.map((entry) => rowView(entry, opensByItself || isOpenRow(entry))));
    shown += page.length;
    more.hidden = shown === entries.length;
    about.textContent = statusLine(shown, entries.length, isOutsideFilters);
  };
  more.onclick = showMore;
  const openIndex = entries.findIndex(isOpenRow);
  do showMore();
  while (shown <= openIndex);
}

// Following the reader.

function changeFilter(changes) {
  updateView(changes);
  const found = findEntries();
  if (!found.entries.some(isOpenRow)) updateView(NOTHING_OPEN);
  else if (view.cell && view.cell !== view.at) updateView({ at: undefined });
  draw(found);
}

// Show as much around the open failure as still leaves it in the upper part of the screen. The focus goes there too.
function reveal() {
  const row = rows.querySelector(".test[open]");
  const target = (row?.querySelector(".outcome[open]") ?? row)?.firstChild ?? section.querySelector("h2");
  for (const element of [section, row, target].filter(Boolean)) {
    element.scrollIntoView();
    if (target.getBoundingClientRect().bottom < 0.6 * innerHeight) break;
  }
  target.focus({ preventScroll: true });
}

function followAddress() {
  view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!location.hash && causes.length) view.show = "problems";
  if (![...form.elements.show.options].some((option) => option.value === view.show)) view.show = "all";
  draw(findEntries());
  const linkThatLedAway = summaryLinks[history.state?.link];
  if (linkThatLedAway) linkThatLedAway.focus();
  else if (location.hash) reveal();
}

function followLink(link) {
  // A link to the view that is shown already changes no address.
  if (link.hash === location.hash) reveal();
  else history.replaceState({ link: summaryLinks.indexOf(link) }, "");
}

function copy(button) {
  // The clipboard's own interface is missing where a page is served without TLS.
  getSelection().selectAllChildren(button.previousElementSibling);
  if (!document.execCommand("copy")) return;
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

function addOptions(select, names) {
  for (const name of new Set(names)) if (name) select.append(new Option(name, name));
}

addOptions(form.elements.suite, suites.map((suite) => suite.name));
addOptions(form.elements.cell, suites.flatMap((suite) => suite.jobs.map((job) => job.cell)));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  reveal();
});
chip.addEventListener("click", () => {
  changeFilter({ test: undefined, cause: undefined });
  section.querySelector("h2").focus({ preventScroll: true });
});
addEventListener("input", ({ target }) => {
  // A new search, or another suite, leaves behind the chosen cause, or the chosen test with its suite.
  const chosen = view.test ? { test: undefined, suite: undefined } : { cause: undefined };
  const dropped = ["text", "suite"].includes(target.name) ? chosen : {};
  changeFilter({ ...dropped, [target.name]: target.value || undefined });
  if (target.name === "text") section.scrollIntoView();
});
addEventListener("click", ({ target }) => {
  if (summaryLinks.includes(target.closest("a"))) followLink(target.closest("a"));
  if (target.matches(".command button")) copy(target);
});
addEventListener("hashchange", followAddress);
followAddress();
