// The view of the sweeps: time over a copy's, as one size grows.
"use strict";

function sweepChart(run, points, varied) {
  const x = points.map((point) => point.sweep[2]);
  const names = points.map((point) => point.name);
  const traces = ["tfuse", ...PEERS].map((backend) => {
    const y = names.map((name) => overFloor(run, name, backend));
    const hovertext = names.map((name, n) => {
      const time = micro(lookUp(run, name, backend)?.median ?? NaN);
      return `${plain(name)}, ${BACKENDS[backend].title}: ${time} µs, ${times(y[n])} a copy`;
    });
    return (
      y.some(Number.isFinite) && backendTrace(backend, { mode: "lines+markers", x, y, customdata: names, hovertext })
    );
  });
  const xaxis = axis(plain(varied), {
    type: "log",
    tickvals: x,
    ticktext: x.map(String),
    tickangle: -45,
    ...upright(),
  });
  return chart(
    traces.filter(Boolean),
    { xaxis, yaxis: ratioAxis(), shapes: [levelLine(1)], showlegend: true },
    300,
    run,
  );
}

/** The chart's points, for the keyboard and for those who want the numbers. */
function sweepTable(run, title, points) {
  const backends = ["tfuse", ...PEERS].filter((backend) => points.some(({ name }) => lookUp(run, name, backend)));
  const rows = points.map(({ name, sweep }) => [
    workloadLink(name, { run: run.id }),
    number(sweep[2]),
    ...backends.map((backend) => floorCell(run, name, backend) ?? timeCell(lookUp(run, name, backend), run)),
  ]);
  const titles = ["Workload", ">Size", ...backends.map((backend) => `>${BACKENDS[backend].title} over copy`)];
  const key = `open.${title}`;
  const toggle = ({ target }) => target.isConnected && remember({ [key]: target.open ? "yes" : null });
  return h("details", { open: state().has(key), toggle }, h("summary", {}, "The points"), table(title, titles, rows));
}

function sweepsView(chosen) {
  const [run, all] = latestWith(chosen, (each) => each.sweep);
  if (!run) return [panel("No sweep yet", null, commandBlock(`${DATA.command} run --suite sweep`))];
  const curves = new Map();
  for (const point of all.sort((a, b) => a.sweep[2] - b.sweep[2])) {
    const title = `${point.sweep[0]} by ${point.sweep[1]}`;
    curves.set(title, [...(curves.get(title) ?? []), point]);
  }
  const panels = [...curves]
    .sort(([a], [b]) => a.localeCompare(b))
    .map(([title, points]) =>
      panel(title, null, sweepChart(run, points, points[0].sweep[1]), sweepTable(run, title, points)),
    );
  const source = run === chosen ? "" : ` ${chosen.name} has no sweep, so this is ${run.name}'s.`;
  return [
    h(
      "div",
      {},
      h("h1", {}, "Sweeps"),
      note(`GPU time over a copy's; a gap is a wrong or failed result.${source}`),
      borrowedNote(
        run,
        all.map((each) => each.name),
        [...PEERS, "copy"],
      ),
    ),
    h("div", { class: "columns" }, panels),
  ];
}
