// The view of a series of runs: its trends and change points.
"use strict";

/** With a long history only some runs get a tick. */
function runsAxis(series) {
  const ticks = series.map((_, n) => n).filter((n) => (series.length - 1 - n) % Math.ceil(series.length / 20) === 0);
  const names = series.map((run) => run.name);
  return namesAxis(names, {
    tickvals: ticks,
    ticktext: ticks.map((n) => plain(names[n])),
    showgrid: false,
    ...upright(),
  });
}

const runLabel = (run) => plain(`${run.name} ${run.subject}`);

const chosenShifts = (run, name) =>
  shiftsOf(run).filter((shift) => shift.workload === name && shift.figure === chosenFigure().name);

/** Peers several times slower would flatten tfuse's line, so they are hidden until they are asked for. */
const showsPeers = () => state().get("peers") === "shown";

function historyControls() {
  const options = ["hidden", "shown"].map((word) => [word, word]);
  return [figurePicker(), picker("Peers", "peers", options, showsPeers() ? "shown" : "hidden")];
}

function historyChart(run, name) {
  const figure = chosenFigure();
  const series = seriesOf(run);
  const timed = (backend) => series.map((each) => own(each, name, backend)).filter((result) => bandOf(result, figure));
  const positions = (results) => results.map((result) => series.indexOf(result.run));
  const ours = timed("tfuse");
  const edge = { x: positions(ours), mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const traces = [
    { ...edge, y: ours.map((result) => bandOf(result, figure).low), showlegend: false },
    {
      ...edge,
      y: ours.map((result) => bandOf(result, figure).high),
      name: "Noise band",
      fill: "tonexty",
      fillcolor: "#1d5fd12b",
    },
  ];
  for (const backend of Object.keys(BACKENDS).filter((each) => timed(each).length)) {
    const results = timed(backend);
    const hovertext = results.map(
      (result) => `${BACKENDS[backend].title}: ${withUnit(figure)(valueOf(result, figure))}<br>${runLabel(result.run)}`,
    );
    const y = results.map((result) => valueOf(result, figure));
    const visible = showsPeers() || !PEERS.includes(backend) || "legendonly";
    traces.push(backendTrace(backend, { mode: "lines+markers", x: positions(results), y, hovertext, visible }));
  }
  const shapes = chosenShifts(run, name).map((shift) => ({
    type: "rect",
    layer: "below",
    yref: "paper",
    y0: 0,
    y1: 1,
    x0: series.indexOf(DATA.runs[shift.last]),
    x1: series.indexOf(DATA.runs[shift.first]),
    line: { width: 0 },
    fillcolor: shift.after > shift.before ? "#bb2d2722" : "#13744a22",
    label: {
      text: shift.before ? percent(shift.after / shift.before) : "",
      ...(isNarrow() ? { textangle: -90 } : { textposition: "top center" }),
    },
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
    yaxis: axis(`${figure.title}, ${figure.unit}`),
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
      const [figure, there] = [figureByName(shift.figure), { run: first.id, base: last.id, figure: shift.figure }];
      return [
        workloadLink(shift.workload, there),
        figure.title,
        link(h("code", {}, shift.commits), { view: "compare", ...there }),
        first.subject,
        number(shift.before, withUnit(figure)),
        number(shift.after, withUnit(figure)),
        ratioCell(shift.after / shift.before, shift.after > shift.before ? figure.rise : figure.fall, percent),
      ];
    });
  return rows.length
    ? table(
        "shifts",
        ["Workload", "Figure", "Commits", "Subject of the later one", ">Before", ">After", ">Change"],
        rows,
      )
    : note("None. No figure has moved beyond its noise from one measured commit to the next.");
}

function historyView(run) {
  const series = seriesOf(run);
  const names = [...new Set(series.flatMap((each) => [...each.workloads.keys()]))];
  const moved = shiftsOf(run).findLast((shift) => shift.figure === chosenFigure().name)?.workload;
  const [asked, shifts] = [state().get("workload"), shiftTable(shiftsOf(run))];
  const name = [asked, moved, names[0]].find((each) => names.includes(each));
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
    historyControls(),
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
      asked && asked !== name
        ? `No run here measured ${asked}, so this is ${name}.`
        : "Shaded columns are change points.",
      choice,
      historyChart(run, name),
    ),
    panel(
      "Change points",
      "The cause is in the range of commits, as git log takes it. Before and After were measured at its two ends.",
      shiftsOf(run).length > 0 && controls(filterFor(shifts, "Filter by name, figure or commit")),
      shifts,
    ),
    panel("Runs", run.environment, table("runs", ["Run", "Date", "Subject", ">Workloads", ">Wrong or failed"], rows)),
  ];
}
