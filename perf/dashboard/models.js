// What a user waits for besides kernels: whole models, the host's time for a call, and planning.
"use strict";

/** tfuse's figure, and in brackets its ratio to Inductor's. */
function besideInductor(run, name, field, format) {
  const [ours, inductor] = [own(run, name)?.[field], lookUp(run, name, "inductor")];
  const beside = restingOn(
    run,
    [inductor],
    number(ours / inductor?.[field], (over) => ` (${times(over)})`),
  );
  return number(ours, (value) => [format(value), beside?.content]);
}

function modelsPanel(chosen) {
  const [run, models] = latestWith(chosen, (each) => each.family === "model");
  if (!run) return null;
  const backends = ["tfuse", ...PEERS].filter((backend) => models.some(({ name }) => lookUp(run, name, backend)));
  const rows = models.map(({ name }) => {
    const steps = backends.map((backend) => lookUp(run, name, backend));
    return [
      workloadLink(name, { run: run.id }),
      ...steps.map((result) =>
        restingOn(
          run,
          [result],
          figureCell(result, GPU, (us) => fixed(us / 1e3, 2)),
        ),
      ),
      overPeerCell(run, name),
      besideInductor(run, name, "peak_bytes", (bytes) => fixed(bytes / 1e9, 2)),
      ...["cold_compile_s", "warm_compile_s"].map((field) => besideInductor(run, name, field, (s) => fixed(s, 1))),
    ];
  });
  const titles = backends.map((backend) => `>${BACKENDS[backend].title} ms`);
  const more = [">Over fastest peer", ">Peak GB", ">Cold first step s", ">Warm first step s"];
  const source = run === chosen ? "" : ` From ${run.name}.`;
  const about = `The last four columns are tfuse's, with the ratio to Inductor's in brackets.${source}`;
  const borrowed = borrowedNote(
    run,
    models.map((each) => each.name),
    PEERS,
  );
  return panel("Whole models", about, table("models", ["Model", ...titles, ...more], rows), borrowed);
}

function hostPanel(chosen) {
  const [run, calls] = latestWith(chosen, (each) => each.family === "host");
  if (!run) return null;
  const backends = ["tfuse", "inductor", "eager"];
  const rows = calls.map(({ name }) => [
    workloadLink(name, { run: run.id }),
    ...backends
      .map((backend) => lookUp(run, name, backend))
      .map((result) => restingOn(run, [result], number(result?.host_us, micro))),
  ]);
  const titles = backends.map((backend) => `>${BACKENDS[backend].title} µs`);
  const borrowed = borrowedNote(
    run,
    calls.map((each) => each.name),
    backends,
  );
  return panel(
    "Host time for one tiny kernel",
    `From ${run.name}.`,
    table("host", ["Call", ...titles], rows),
    borrowed,
  );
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
  return panel("Planning a graph ten times larger", `From ${latest.name}.`, table("planning", titles, rows));
}
