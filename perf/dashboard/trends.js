// The views of several runs: the history, and any two compared.
"use strict";

function clue({ before, after }) {
  if (after?.message) return after.message.split("\n")[0].slice(0, 120);
  if (!before?.median || !after?.median) return "";
  const launches = before.launches === after.launches ? "" : `, launches ${before.launches} → ${after.launches}`;
  return (sameKernels(before, after) ? "same kernels" : "kernels changed") + launches;
}

function differenceTable(differences) {
  const rows = differences.map((each) => [
    workloadLink(each.name, { run: (each.after ?? each.before).run.id, base: each.after && each.before?.run.id }),
    timeCell(each.before),
    timeCell(each.after),
    ratioCell(each.ratio, each.verdict, percent),
    verdictCell(each.verdict),
    clue(each),
  ]);
  return table(["Workload", ">Before µs", ">After µs", ">Change", "Verdict", "Clue"], rows);
}

/** With a long history only some runs get a tick. */
function runsAxis(series) {
  const ticks = series.map((_, n) => n).filter((n) => (series.length - 1 - n) % Math.ceil(series.length / 20) === 0);
  const names = series.map((run) => run.name);
  return namesAxis(names, { tickvals: ticks, ticktext: ticks.map((n) => plain(names[n])), showgrid: false });
}

const runLabel = (run) => plain(`${run.name} ${run.subject}`);

function historyChart(run, name) {
  const series = seriesOf(run);
  const timed = (backend) => series.map((each) => own(each, name, backend)).filter((result) => result?.median);
  const positions = (results) => results.map((result) => series.indexOf(result.run));
  const ours = timed("tfuse");
  const edge = { x: positions(ours), mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const traces = [
    { ...edge, y: ours.map((result) => result.low), showlegend: false },
    { ...edge, y: ours.map((result) => result.high), name: "Noise band", fill: "tonexty", fillcolor: "#1d5fd12b" },
  ];
  for (const backend of Object.keys(BACKENDS).filter((each) => timed(each).length)) {
    const results = timed(backend);
    const hovertext = results.map(
      (result) => `${BACKENDS[backend].title}: ${micro(result.median)} µs<br>${runLabel(result.run)}`,
    );
    const line = { mode: "lines+markers", x: positions(results), y: results.map((result) => result.median), hovertext };
    // Peers several times slower would flatten tfuse's line, so they wait behind a click on the legend.
    traces.push(backendTrace(backend, { ...line, visible: PEERS.includes(backend) ? "legendonly" : true }));
  }
  const shapes = shiftsOf(run)
    .filter((shift) => shift.workload === name)
    .map((shift) => ({
      type: "rect",
      layer: "below",
      yref: "paper",
      y0: 0,
      y1: 1,
      x0: series.indexOf(DATA.runs[shift.last]),
      x1: series.indexOf(DATA.runs[shift.first]),
      line: { width: 0 },
      fillcolor: shift.after > shift.before ? "#bb2d2722" : "#13744a22",
      label: { text: percent(shift.after / shift.before), textposition: "top center" },
    }));
  const broken = series.filter((each) => own(each, name) && !own(each, name).median);
  const annotations = broken.map((each) => ({
    x: series.indexOf(each),
    yref: "paper",
    y: 0,
    text: own(each, name).status,
    showarrow: false,
    font: { color: "#bb2d27" },
  }));
  const legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" };
  return chart(traces, {
    xaxis: runsAxis(series),
    yaxis: axis("GPU µs"),
    shapes,
    annotations,
    legend,
    showlegend: true,
  });
}

/** Each step uses the workloads that its run shares with earlier ones, so a partial run does not bend the line. */
function overallChart(series) {
  const widest = Math.max(...series.map((each) => judged(each).length));
  let level = 1;
  const y = series.map((run) => {
    const older = earlier(run);
    const lastTimed = (name) => older.map((each) => own(each, name)).find((result) => result?.median);
    const known = judged(run)
      .map(({ name }) => ratio(own(run, name), lastTimed(name)))
      .filter(Number.isFinite);
    level *= known.length ? geometricMean(known) ** (known.length / widest) : 1;
    return level;
  });
  const hovertext = series.map((run, n) => `${percent(y[n])} since the first run<br>${runLabel(run)}`);
  const trace = backendTrace("tfuse", { mode: "lines+markers", y, hovertext });
  const range = [Math.min(0.95, ...y) - 0.02, Math.max(1.05, ...y) + 0.02];
  return chart(
    [trace],
    { xaxis: runsAxis(series), yaxis: axis("", { tickformat: ".0%", range }), shapes: [levelLine(1)] },
    240,
  );
}

function shiftTable(shifts) {
  const rows = [...shifts]
    .sort((a, b) => b.first - a.first)
    .map((shift) => {
      const [last, first] = [DATA.runs[shift.last], DATA.runs[shift.first]];
      return [
        workloadLink(shift.workload, { run: first.id, base: last.id }),
        link(h("code", {}, shift.commits), { view: "compare", run: first.id, base: last.id }),
        first.subject,
        number(shift.before, micro),
        number(shift.after, micro),
        ratioCell(shift.after / shift.before, shift.after > shift.before ? "slower" : "faster", percent),
      ];
    });
  return rows.length
    ? table(["Workload", "Commits", "First run at the new level", ">Before µs", ">After µs", ">Change"], rows)
    : note("None. A change point needs two runs at the old level and two at the new one.");
}

function historyView(run) {
  const series = seriesOf(run);
  const names = [...new Set(series.flatMap((each) => [...each.workloads.keys()]))];
  const name = [state().get("workload"), shiftsOf(run).at(-1)?.workload, names[0]].find((each) => names.includes(each));
  const rows = [...series]
    .reverse()
    .map((each) => [
      link(each.name, { view: "overview", run: each.id, base: null }),
      each.date,
      each.subject,
      number(each.workloads.size),
      number(each.results.filter((result) => result.status !== "ok").length),
    ]);
  const choice = controls(
    picker(
      "Workload",
      "workload",
      names.map((each) => [each, each]),
      name,
    ),
    link("Open it", { view: "workload", workload: name }),
  );
  return [
    panel(
      "All workloads",
      "tfuse's GPU time against the first run's, geometric mean. Lower is better.",
      overallChart(series),
    ),
    panel(
      "One workload",
      "Shaded columns are change points. Click the legend to add a peer.",
      choice,
      historyChart(run, name),
    ),
    panel("Change points", "The cause is in the range of commits, as git log takes it.", shiftTable(shiftsOf(run))),
    panel("Runs", run.environment, table(["Run", "Date", "Subject", ">Workloads", ">Wrong or failed"], rows)),
  ];
}

/** The run in the address, if it is from the same device. */
function baseOf(run, otherwise) {
  const base = runById(state().get("base"));
  return base?.device === run.device ? base : otherwise;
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

function changeChart(differences) {
  const timed = differences.filter((each) => Number.isFinite(each.ratio)).sort((a, b) => b.ratio - a.ratio);
  const colors = { slower: "#bb2d27", faster: "#13744a", same: "#b4bcc8" };
  const trace = {
    type: "bar",
    y: timed.map((each) => each.ratio - 1),
    marker: { color: timed.map((each) => colors[each.verdict]) },
    customdata: timed.map((each) => each.name),
    hovertext: timed.map((each) => `${plain(each.name)}: ${percent(each.ratio)}`),
    hoverinfo: "text",
  };
  const yaxis = axis("Change in GPU time", { tickformat: "+.1~%", zeroline: true });
  return timed.length > 0 && chart([trace], { xaxis: { visible: false }, yaxis }, 240);
}

function compareView(run) {
  const base = baseOf(run, earlier(run)[0] ?? comparableTo(run).find((other) => other !== run));
  if (!base) return [panel("Nothing to compare", `This is the only run on ${run.device}.`)];
  const names = [...new Set([...base.workloads.keys(), ...run.workloads.keys()])].filter(
    (name) => own(base, name) || own(run, name),
  );
  const differences = names.map((name) => difference(name, own(base, name), own(run, name))).sort(worstFirst);
  const tallies = VERDICTS.map((wanted) => [differences.filter((each) => each.verdict === wanted).length, wanted]);
  const mean = geometricMean(differences.map((each) => each.ratio));
  const summary = tallies
    .filter(([n]) => n)
    .map((pair) => pair.join(" "))
    .join(", ");
  const about = `${summary}. ${Number.isFinite(mean) ? `${percent(mean)} in the geometric mean. ` : ""}Grey changes are within the noise.`;
  const pickers = controls(basePicker(run, base), picker("After", "run", runOptions(seriesOf(run)), run.id));
  return [panel(`${base.name} → ${run.name}`, about, pickers, changeChart(differences), differenceTable(differences))];
}
