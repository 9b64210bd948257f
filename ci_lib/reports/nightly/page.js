// The list of tests. The address holds the filter, so every view can be linked to.
// Users' text only ever becomes text nodes.
"use strict";

const { suites, texts } = JSON.parse(document.getElementById("data").textContent);
const form = document.querySelector("form");
const [rows, about, more, chosen] = ["rows", "about", "more", "chosen"].map((id) => document.getElementById(id));
const PAGE = 100;
const WORDS = { F: "failed", E: "error", "?": "error", "~": "flaky", ".": "passed", x: "xfailed", s: "skipped", "=": "unchanged", q: "quarantined" };
const SIGNS = { failed: "✕", error: "!", flaky: "~", quarantined: "✕", passed: "✓", xfailed: "✓", skipped: "–", unchanged: "=" };
const SHOWN = {
  all: () => true,
  problems: (one) => "FE?".includes(one.mark),
  flaky: (one) => one.mark === "~",
  skipped: (one) => one.mark === "s",
  new: (one, suite, test) => suite.new[test]?.includes(one.job.cell),
  fixed: (one, suite, test) => suite.fixed[test]?.includes(one.job.cell),
  nowhere: (one, suite, test) => test in suite.nowhere,
  quarantined: (one) => one.mark === "q",
};
for (const kind of ["to_quarantine", "to_release", "slower"]) SHOWN[kind] = (one, suite, test) => test in suite[kind];

// `test` and `cause` narrow the list. `open` is the row that is open, `of` its suite, and `at` its open cell.
let choice = {};

function choose(changes) {
  choice = Object.fromEntries(Object.entries({ ...choice, ...changes }).filter(([, value]) => value !== undefined));
  history.replaceState(null, "", `#${new URLSearchParams(choice)}`);
}

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter(Boolean));
  return element;
}

function pill(word, text = word) {
  return make("span", `pill ${word}`, `${SIGNS[word]} ${text}`);
}

// Its content is made when it is first opened.
function fold(className, summary, content, isOpen, onOpen) {
  const element = make("details", className, make("summary", "", ...summary));
  const fill = () => element.children.length === 1 && element.append(make("div", "", ...content()));
  element.addEventListener("toggle", fill);
  element.firstChild.addEventListener("click", () => element.open || onOpen?.());
  if (isOpen) fill();
  element.open = isOpen;
  return element;
}

function block(title, text) {
  return text ? [make("p", "quiet", title), make("pre", "", text)] : [];
}

function command(title, text) {
  if (!text) return [];
  const [pre, button] = [make("pre", "", text), make("button", "", "Copy")];
  button.onclick = () => {
    // The clipboard's own interface is missing where a page is served without TLS.
    getSelection().selectAllChildren(pre);
    if (document.execCommand("copy")) button.textContent = "Copied";
  };
  return [make("p", "quiet", title), make("div", "command", pre, button)];
}

function rank([who, ...numbers], failure, isOpen) {
  const [fate, detail, output, log] = numbers.map((number) => texts[number]);
  const summary = [make("b", "", who), " ", make("span", "code", fate)];
  const content = [...block("Traceback", detail), ...block(`Log: ${texts[failure.folder]}/${log}`, output)];
  return content.length ? fold("rank", summary, () => content, isOpen) : make("p", "rank", ...summary);
}

function account({ failure, bisect }) {
  if (!failure.ranks) return [make("p", "quiet", "There was no room for this traceback. It is in the job's junit.xml.")];
  return [
    ...block("Collectives", texts[failure.calls]),
    ...failure.hints.map((hint) => make("p", "notice", texts[hint])),
    ...failure.ranks.map((one, index) => rank(one, failure, index === 0)),
    texts[failure.where] && make("p", "quiet", `It ran on ${texts[failure.where]}.`),
    ...command("To reproduce", texts[failure.rerun]),
    ...command("To find the commit", bisect),
  ];
}

function outcomes({ suite, test, all }) {
  const failures = all.filter((one) => one.failure);
  const isChosen = choice.test === suite.tests[test] || isOpenRow(suite, test);
  const first = failures.find((one) => isChosen && one.job.cell === choice.at) ?? failures.find((one) => one.isWanted);
  const failed = failures.map((one) => {
    const attempt = one.mark === "~" ? "passed on a retry; the attempt before it failed: " : "";
    const summary = [
      one.mark === "?" ? pill("error", "no result") : pill(WORDS[one.mark]), " ",
      SHOWN.new(one, suite, test) && make("span", "pill failed", "new"), " ",
      make("b", "", one.job.cell), " ", attempt, make("span", "code", one.message), make("span", "quiet", one.past),
    ];
    const onOpen = () => choose({ of: suite.name, open: suite.tests[test], at: one.job.cell });
    return fold("outcome", summary, () => account(one), one === (first ?? failures[0]), onOpen);
  });
  const alike = new Map();
  for (const one of all.filter((one) => !one.failure)) {
    if (SHOWN.fixed(one, suite, test)) one.message = "fixed in";
    const key = one.mark + one.message + one.past;
    if (!alike.has(key)) alike.set(key, []);
    alike.get(key).push(one);
  }
  const others = [...alike.values()].map((same) => {
    const cells = make("span", "quiet", same.map((one) => one.job.cell).join(", "));
    return make("p", "", pill(WORDS[same[0].mark]), " ", same[0].message, " ", cells, " ", make("span", "quiet", same[0].past));
  });
  return [...failed, ...others];
}

function isOpenRow(suite, test) {
  return choice.of === suite.name && choice.open === suite.tests[test];
}

function row({ suite, test, all }, isOnly) {
  const pills = Object.keys(SIGNS).map((word) => {
    const count = all.filter((one) => WORDS[one.mark] === word).length;
    return count && pill(word, all.length > 1 ? `${count} ${word}` : word);
  });
  const name = make("span", "code", suite.tests[test]);
  const summary = [make("span", "pills", ...pills), name, " ", make("span", "quiet", suite.name)];
  const onOpen = () => choose({ of: suite.name, open: suite.tests[test], at: undefined });
  return fold("test", summary, () => outcomes({ suite, test, all }), isOnly || isOpenRow(suite, test), onOpen);
}

function matches(choice, isByName = false) {
  const words = (choice.text ?? "").trim().toLowerCase();
  const isShown = Object.hasOwn(SHOWN, choice.show) ? SHOWN[choice.show] : SHOWN.all;
  const found = [];
  for (const suite of suites.filter((one) => !choice.suite || one.name === choice.suite)) {
    suite.tests.forEach((name, test) => {
      if (choice.test && name !== choice.test) return;
      const all = [];
      suite.jobs.forEach((job, index) => {
        const mark = suite.marks[test][index];
        if (mark === "-" || (choice.cell && job.cell !== choice.cell)) return;
        const failure = job.failures[test];
        const message = texts[failure ? failure.message : job.skips[test]] ?? "";
        all.push({ job, mark, failure, message, past: texts[job.pasts[test]] ?? "", bisect: texts[job.bisect[test]] });
      });
      const isNamed = name.toLowerCase().includes(words);
      const isWanted = (one) =>
        isShown(one, suite, test) &&
        (isNamed || (!isByName && one.message.toLowerCase().includes(words))) &&
        (!choice.cause || String(one.failure?.cause) === choice.cause);
      for (const one of all) one.isWanted = isWanted(one);
      if (all.some((one) => one.isWanted)) found.push({ suite, test, all });
    });
  }
  return found;
}

function show() {
  for (const field of form.elements) field.value = choice[field.name] ?? (field.name === "show" ? "all" : "");
  let found = matches(choice);
  const isWidened = !found.length && Boolean(choice.text?.trim());
  if (isWidened) found = matches({ text: choice.text }, true);
  const jobs = suites.find((one) => one.name === choice.suite)?.jobs ?? [];
  const job = jobs.find((one) => jobs.length === 1 || one.cell === choice.cell);
  const which = isWidened && found.length ? " with this name, outside the filters" : choice.cause ? " with this cause" : "";
  const unrun = suites.filter((one) => choice.show === "nowhere" && one.unrun !== null);
  about.textContent = [`${found.length} test${found.length === 1 ? "" : "s"}${which}`, ...(job?.about ?? [])].join(" · ");
  chosen.hidden = !choice.test && !choice.cause;
  chosen.textContent = `✕ Only ${choice.test ?? "one cause"}`;
  rows.replaceChildren(...unrun.map((one) => make("p", "unrun", make("b", "", one.name), " ran no test: ", texts[one.unrun])));
  let shown = 0;
  more.onclick = () => {
    rows.append(...found.slice(shown, (shown += PAGE)).map((one) => row(one, found.length === 1)));
    more.hidden = shown >= found.length;
  };
  const last = found.findIndex((one) => isOpenRow(one.suite, one.test));
  do more.onclick();
  while (shown <= last);
}

// For those who use the keyboard, the focus goes where the view goes.
function reveal() {
  if (!location.hash) return;
  const target = rows.querySelector(".outcome[open] > summary") ?? rows.querySelector(".test[open] > summary");
  (choice.open && target ? target.closest(".test") : document.getElementById("tests")).scrollIntoView();
  (target ?? document.querySelector("#tests h2")).focus({ preventScroll: true });
}

function follow() {
  choice = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!location.hash && document.getElementById("causes")) choice.show = "problems";
  show();
  reveal();
}

function offer(select, names) {
  for (const name of new Set(names)) if (name) select.append(new Option(name, name));
}

offer(form.elements.suite, suites.map((suite) => suite.name));
offer(form.elements.cell, suites.flatMap((suite) => suite.jobs.map((job) => job.cell)));
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => [choose(Object.fromEntries(new FormData(form))), show()]);
chosen.onclick = () => [choose({ test: undefined, cause: undefined }), show()];
addEventListener("hashchange", follow);
// A link to the view that is shown already changes no address.
addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && reveal());
follow();
