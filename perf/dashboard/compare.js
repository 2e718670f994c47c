// The view of any two runs, compared.
"use strict";

function clue({ before, after }) {
  if (after?.message) return after.message.split("\n")[0].slice(0, 120);
  if (!before?.median || !after?.median) return "";
  const launches = before.launches === after.launches ? "" : `, launches ${before.launches} → ${after.launches}`;
  return (sameKernels(before, after) ? "same kernels" : "kernels changed") + launches;
}

function differenceTable(name, changes) {
  const rows = changes.map((each) => [
    workloadLink(each.name, {
      run: (each.after ?? each.before).run.id,
      base: each.after && each.before?.run.id,
      figure: each.figure.name,
    }),
    each.figure.title,
    figureCell(each.before, each.figure),
    figureCell(each.after, each.figure),
    ratioCell(each.ratio, each.verdict, percent),
    verdictCell(each.verdict),
    clue(each),
  ]);
  return table(name, ["Workload", "Figure", ">Before", ">After", ">Change", "Verdict", "Clue"], rows);
}

const baseOf = (otherwise) => runById(state().get("base")) ?? otherwise;
const chosenFigure = () => figureByName(state().get("figure")) ?? GPU;

function figurePicker() {
  const options = FIGURES.map(({ name, title }) => [name, title]);
  return picker("Figure", "figure", options, chosenFigure().name);
}

function basePicker(run, base) {
  const label = (other) => `${other.environment === run.environment ? other.name : other.id} ${other.subject}`;
  return picker(
    "Before",
    "base",
    comparableTo(run)
      .map((other) => [other.id, label(other)])
      .reverse(),
    base.id,
  );
}

function changeChart(changes, figure) {
  const known = changes.filter((each) => Number.isFinite(each.ratio)).sort((a, b) => b.ratio - a.ratio);
  const colors = { bad: "#bb2d27", good: "#13744a" };
  const trace = {
    type: "bar",
    y: known.map((each) => each.ratio - 1),
    marker: { color: known.map((each) => colors[TONES[each.verdict]] ?? "#b4bcc8") },
    customdata: known.map((each) => each.name),
    hovertext: known.map((each) => `${plain(each.name)}: ${percent(each.ratio)}`),
    hoverinfo: "text",
  };
  const yaxis = axis(`${figure.title}, change`, { tickformat: "+.1~%", zeroline: true });
  return known.length > 0 && chart([trace], { xaxis: { visible: false }, yaxis }, 240);
}

function tally(changes, figure) {
  const counts = VERDICTS.map((wanted) => [changes.filter((each) => each.verdict === wanted).length, wanted]);
  const parts = counts.filter(([n]) => n).map(([n, word]) => tinted(TONES[word], `${n} ${word}`));
  const mean = geometricMean(changes.map((each) => each.ratio));
  const overall = Number.isFinite(mean) ? `; ${percent(mean)} in the geometric mean.` : ".";
  return (
    parts.length > 0 &&
    h(
      "div",
      {},
      `${figure.title}: `,
      parts.map((part, n) => [n > 0 && ", ", part]),
      overall,
    )
  );
}

function compareView(run) {
  const base = baseOf(earlier(run)[0] ?? comparableTo(run).find((other) => other !== run));
  if (!base) return [panel("Nothing to compare", `This is the only run on ${run.device}.`)];
  const names = [...new Set([...base.workloads.keys(), ...run.workloads.keys()])].filter(
    (name) => own(base, name) || own(run, name),
  );
  const changes = names.flatMap((name) => differences(name, own(base, name), own(run, name))).sort(worstFirst);
  const of = (figure) => changes.filter((each) => each.figure === figure);
  const figure = chosenFigure();
  const listed = changes.filter((each) => each.figure === figure || TONES[each.verdict]);
  const rows = differenceTable("compare", listed);
  return [
    panel(
      `${base.name} → ${run.name}`,
      FIGURES.map((each) => tally(of(each), each)),
      controls(basePicker(run, base), picker("After", "run", runOptions(seriesOf(run)), run.id), figurePicker()),
      changeChart(of(figure), figure),
      note("Grey changes are within the noise. The table has this figure for every workload, and others that changed."),
      controls(filterFor(rows, "Filter by name, figure or verdict")),
      rows,
    ),
  ];
}
