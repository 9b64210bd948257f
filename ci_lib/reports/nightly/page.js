// The list of tests. The address holds the filter, so every view can be linked to.
// Users' text only ever becomes text nodes.
"use strict";

const { suites, texts } = JSON.parse(document.getElementById("data").textContent);
const form = document.querySelector("form");
const [rows, about, more] = ["rows", "about", "more"].map((id) => document.getElementById(id));
const PAGE = 100;
const WORDS = { F: "failed", E: "error", "?": "error", "~": "flaky", ".": "passed", x: "xfailed", s: "skipped", "=": "unchanged" };
const SIGNS = { failed: "✕", error: "!", flaky: "~", passed: "✓", xfailed: "✓", skipped: "–", unchanged: "=" };
const SHOWN = {
  all: () => true,
  problems: (one) => "FE?".includes(one.mark),
  flaky: (one) => one.mark === "~",
  skipped: (one) => one.mark === "s",
  new: (one, suite, test) => suite.new[test]?.includes(one.job.cell),
  fixed: (one, suite, test) => suite.fixed[test]?.includes(one.job.cell),
  nowhere: (one, suite, test) => test in suite.nowhere,
};

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter(Boolean));
  return element;
}

function pill(word, text = word) {
  return make("span", `pill ${word}`, `${SIGNS[word]} ${text}`);
}

// Its content is made when it is first opened.
function fold(className, summary, content, isOpen) {
  const element = make("details", className, make("summary", "", ...summary));
  const fill = () => element.children.length === 1 && element.append(make("div", "", ...content()));
  element.addEventListener("toggle", fill);
  if (isOpen) fill();
  element.open = isOpen;
  return element;
}

function block(title, text) {
  return text ? [make("p", "quiet", title), make("pre", "", text)] : [];
}

function rank([who, ...numbers], failure, isOpen) {
  const [fate, detail, output, log] = numbers.map((number) => texts[number]);
  const summary = [make("b", "", who), " ", make("span", "code", fate)];
  const content = [...block("Traceback", detail), ...block(`Log: ${texts[failure.folder]}/${log}`, output)];
  return content.length ? fold("rank", summary, () => content, isOpen) : make("p", "rank", ...summary);
}

function account(failure) {
  if (!failure.ranks) return [make("p", "quiet", "There was no room for this traceback. It is in the job's junit.xml.")];
  return [
    ...block("Collectives", texts[failure.calls]),
    ...failure.hints.map((hint) => make("p", "notice", texts[hint])),
    ...failure.ranks.map((one, index) => rank(one, failure, index === 0)),
    texts[failure.where] && make("p", "quiet", `It ran on ${texts[failure.where]}.`),
    ...block("To reproduce", texts[failure.rerun]),
  ];
}

function outcomes(all) {
  const failed = all.filter((one) => one.failure).map((one, index) => {
    const summary = [pill(WORDS[one.mark]), " ", make("b", "", one.job.cell), " ", make("span", "code", one.message)];
    return fold("outcome", summary, () => account(one.failure), index === 0);
  });
  const alike = new Map();
  for (const one of all.filter((one) => !one.failure)) {
    const key = one.mark + one.message;
    if (!alike.has(key)) alike.set(key, []);
    alike.get(key).push(one);
  }
  const others = [...alike.values()].map((same) => {
    const cells = make("span", "quiet", same.map((one) => one.job.cell).join(", "));
    return make("p", "", pill(WORDS[same[0].mark]), " ", same[0].message, " ", cells);
  });
  return [...failed, ...others];
}

function row({ suite, test, all }, isOpen) {
  const pills = Object.keys(SIGNS).map((word) => {
    const count = all.filter((one) => WORDS[one.mark] === word).length;
    return count && pill(word, all.length > 1 ? `${count} ${word}` : word);
  });
  const name = make("span", "code", suite.tests[test]);
  const summary = [make("span", "pills", ...pills), name, " ", make("span", "quiet", suite.name)];
  return fold("test", summary, () => outcomes(all), isOpen);
}

function matches(choice) {
  const words = (choice.text ?? "").toLowerCase();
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
        all.push({ job, mark, failure, message: texts[failure ? failure.message : job.skips[test]] ?? "" });
      });
      const isNamed = name.toLowerCase().includes(words);
      const isWanted = (one) =>
        isShown(one, suite, test) &&
        (isNamed || one.message.toLowerCase().includes(words)) &&
        (!choice.cause || String(one.failure?.cause) === choice.cause);
      if (all.some(isWanted)) found.push({ suite, test, all });
    });
  }
  return found;
}

function show() {
  const choice = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!location.hash && document.getElementById("causes")) choice.show = "problems";
  for (const field of form.elements) field.value = choice[field.name] ?? (field.name === "show" ? "all" : "");
  const found = matches(choice);
  const jobs = suites.find((one) => one.name === choice.suite)?.jobs ?? [];
  const job = jobs.find((one) => jobs.length === 1 || one.cell === choice.cell);
  const count = `${found.length} test${found.length === 1 ? "" : "s"}${choice.cause ? " with this cause" : ""}`;
  about.textContent = [count, ...(job?.about ?? [])].join(" · ");
  rows.replaceChildren();
  more.onclick = () => {
    const start = rows.children.length;
    rows.append(...found.slice(start, start + PAGE).map((one) => row(one, found.length === 1)));
    more.hidden = rows.children.length === found.length;
  };
  more.onclick();
}

function offer(select, names) {
  for (const name of new Set(names)) if (name) select.append(new Option(name, name));
}

offer(form.elements.suite, suites.map((suite) => suite.name));
offer(form.elements.cell, suites.flatMap((suite) => suite.jobs.map((job) => job.cell)));
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  history.replaceState(null, "", `#${new URLSearchParams(new FormData(form))}`);
  show();
});
const reveal = () => location.hash && document.getElementById("tests").scrollIntoView();
addEventListener("hashchange", () => [show(), reveal()]);
// A link to the view that is shown already changes no address.
addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && reveal());
show();
reveal();
