// What a user waits for besides kernels: whole models, the host's time for a call, and planning.
"use strict";

/** tfuse's figure, and in brackets its ratio to Inductor's. */
function besideInductor(run, name, field, format) {
  const [ours, theirs] = [own(run, name)?.[field], lookUp(run, name, "inductor")?.[field]];
  return number(ours, (value) => format(value) + (theirs ? ` (${times(value / theirs)})` : ""));
}

function modelsPanel(chosen) {
  const [run, models] = latestWith(chosen, (each) => each.family === "model");
  if (!run) return null;
  const backends = ["tfuse", ...PEERS].filter((backend) => models.some(({ name }) => lookUp(run, name, backend)));
  const rows = models.map(({ name }) => {
    const [ours, peer] = [own(run, name), fastestPeer(run, name)];
    const steps = backends.map((backend) => lookUp(run, name, backend));
    return [
      workloadLink(name, { run: run.id }),
      ...steps.map((result) => number(result?.median / 1e3, (ms) => fixed(ms, 2)) ?? timeCell(result)),
      ratioCell(ratio(ours, peer), verdict(peer, ours), times),
      besideInductor(run, name, "peak_bytes", (bytes) => fixed(bytes / 1e9, 2)),
      ...["cold_compile_s", "warm_compile_s"].map((field) => besideInductor(run, name, field, (s) => fixed(s, 1))),
    ];
  });
  const titles = backends.map((backend) => `>${BACKENDS[backend].title} ms`);
  const more = [">Over fastest peer", ">Peak GB", ">First step s, cold", ">Warm"];
  const source = run === chosen ? "" : ` From ${run.name}.`;
  const about = `The last four columns are tfuse's, with the ratio to Inductor's in brackets.${source}`;
  return panel("Whole models", about, table(["Model", ...titles, ...more], rows));
}

function hostPanel(chosen) {
  const [run, calls] = latestWith(chosen, (each) => each.family === "host");
  if (!run) return null;
  const backends = ["tfuse", "inductor", "eager"];
  const rows = calls.map(({ name }) => [
    workloadLink(name, { run: run.id }),
    ...backends.map((backend) => number(lookUp(run, name, backend)?.host_us, micro)),
  ]);
  const titles = backends.map((backend) => `>${BACKENDS[backend].title} µs`);
  return panel("Host time for one tiny kernel", `From ${run.name}.`, table(["Call", ...titles], rows));
}

function planningPanel() {
  const [latest] = DATA.planning;
  if (!latest) return null;
  const rows = latest.rows.map((row) => {
    const base = latest.rows.find((other) => other.graph === row.graph);
    const grown = (field, format) =>
      number(row[field], (value) => format(value) + (row === base ? "" : ` (${times(value / base[field])})`));
    return [
      row.graph,
      number(row.size),
      grown("cpu_s", (seconds) => fixed(seconds, 1)),
      grown("grown_bytes", (bytes) => fixed(bytes / 1e6, 0)),
    ];
  });
  const titles = ["Graph", ">Size", ">CPU s", ">Memory MB"];
  return panel("Planning a graph ten times larger", `From ${latest.name}.`, table(titles, rows));
}
