// The views of one run: the overview, every workload, the sweeps and the cost model.
"use strict";

const overFloor = (run, name, backend) => lookUp(run, name, backend)?.median / lookUp(run, name, "copy")?.floor;
const card = (title, figure, tone, about) =>
  h("section", {}, h("h2", {}, title), h("div", { class: `figure ${tone}` }, figure), note(about));

function standing(run, peer) {
  const pairs = judged(run).map(({ name }) => difference(name, lookUp(run, name, peer), own(run, name)));
  const timed = pairs.filter((pair) => Number.isFinite(pair.ratio));
  const tally = (wanted) => timed.filter((pair) => pair.verdict === wanted).length;
  const speedup = 1 / geometricMean(timed.map((pair) => pair.ratio));
  return { peer, speedup, ahead: tally("faster"), level: tally("same"), behind: tally("slower") };
}

function standingCard({ peer, speedup, ahead, level, behind }) {
  const title = `Against ${BACKENDS[peer].title}`;
  if (!Number.isFinite(speedup)) return card(title, "–", "", "not measured");
  const [figure, tone] = speedup >= 1 ? [`${times(speedup)} faster`, "good"] : [`${times(1 / speedup)} slower`, "bad"];
  return card(title, figure, tone, `${ahead} ahead, ${level} level, ${behind} behind`);
}

function headline(standings, changes) {
  const measured = standings.filter((each) => Number.isFinite(each.speedup));
  const [closest] = measured.sort((a, b) => a.speedup - b.speedup);
  const place = !closest
    ? "No peer has been measured on these workloads."
    : closest.speedup < 1
      ? `tfuse is behind ${BACKENDS[closest.peer].title} on average.`
      : `tfuse is ahead of ${measured.length === PEERS.length ? "every peer" : BACKENDS[closest.peer].title} on average.`;
  const regressed = changes.filter(isRegression).length;
  const broken = changes.filter((each) => each.verdict === "still broken").length;
  const calm = changes.some((each) => each.before) ? "Nothing regressed." : "";
  return [
    place,
    " ",
    regressed ? tinted("bad", `${count(regressed, "workload")} regressed.`) : calm,
    broken > 0 && tinted("bad", ` ${count(broken, "workload")} still wrong or failing.`),
  ];
}

function regressionCard(changes) {
  const compared = changes.filter((each) => each.before);
  const regressed = changes.filter(isRegression).length;
  if (!compared.length && !regressed) return card("Regressions", "–", "", "no earlier run to compare with");
  const since = new Set(compared.map((each) => each.before.run.name));
  const title = `Regressions${since.size === 1 ? ` since ${[...since][0]}` : ""}`;
  const faster = changes.filter((each) => each.verdict === "faster").length;
  return card(
    title,
    String(regressed || "None"),
    regressed ? "bad" : "good",
    `${compared.length} compared, ${faster} faster`,
  );
}

function familyChart(run) {
  const families = [...new Set(judged(run).map((each) => each.family))];
  const traces = ["tfuse", ...PEERS].map((backend) => {
    const means = families.map((family) =>
      geometricMean(
        judged(run)
          .filter((each) => each.family === family)
          .map(({ name }) => overFloor(run, name, backend)),
      ),
    );
    const hovertext = means.map((mean) => `${BACKENDS[backend].title}: ${times(mean)} a copy`);
    // Bars rise from the copy's level, which on a logarithmic axis is their natural zero.
    const bars = { type: "bar", base: 1, y: means.map((mean) => mean - 1), marker: { color: BACKENDS[backend].color } };
    return means.some(Number.isFinite) && backendTrace(backend, { ...bars, zorder: 0, hovertext });
  });
  const yaxis = ratioAxis(RATIO_TICKS.filter((tick) => tick !== 1.25)); // Beside eager's bars it has no room.
  const layout = { xaxis: namesAxis(families, { showgrid: false }), yaxis, shapes: [levelLine(1)] };
  return chart(traces.filter(Boolean), { ...layout, showlegend: true }, 280);
}

function weakestTable(run) {
  const pairs = judged(run).map(({ name }) => difference(name, fastestPeer(run, name), own(run, name)));
  const weakest = pairs.filter((each) => Number.isFinite(each.ratio)).sort((a, b) => b.ratio - a.ratio);
  const rows = weakest
    .slice(0, 9)
    .map((each) => [
      workloadLink(each.name),
      timeCell(each.after),
      timeCell(each.before, run),
      ratioCell(each.ratio, each.verdict, times),
      number(overFloor(run, each.name, "tfuse"), times),
    ]);
  return rows.length
    ? table(["Workload", ">tfuse µs", ">Fastest peer µs", ">Over peer", ">Over copy"], rows)
    : note("No peer has been measured.");
}

function overview(run) {
  const names = [...run.workloads.keys()].filter((name) => own(run, name));
  const changes = names.map((name) => difference(name, previous(run, name), own(run, name)));
  const alarms = changes.filter((each) => isRegression(each) || each.verdict === "still broken").sort(worstFirst);
  const standings = PEERS.map((peer) => standing(run, peer));
  const floors = judged(run)
    .map(({ name }) => overFloor(run, name, "tfuse"))
    .filter(Number.isFinite);
  const floor = floors.length ? times(geometricMean(floors)) : "–";
  const about = [run.name, run.subject, run.date, run.environment].filter(Boolean).join(" · ");
  return [
    h("div", {}, h("h1", {}, headline(standings, changes)), note(about)),
    h(
      "div",
      { class: "cards" },
      standings.map(standingCard),
      card("Time over a copy's", floor, "", `geometric mean of ${count(floors.length, "workload")}`),
      regressionCard(changes),
    ),
    alarms.length > 0 && panel("Needs attention", null, differenceTable(alarms)),
    judged(run).length > 0 &&
      columns(
        panel("GPU time over a copy's", "A copy moves each input and output once. Lower is better.", familyChart(run)),
        panel(
          "Where tfuse is weakest",
          "Its GPU time over the fastest peer's. Italics are from another run.",
          weakestTable(run),
        ),
      ),
    productsPanel(run),
    decoderPanel(run),
    modelsPanel(run),
    columns(hostPanel(run), planningPanel()),
  ];
}

function dotChart(run, names) {
  const traces = ["tfuse", ...PEERS].map((backend) => {
    const x = names.map((name) => overFloor(run, name, backend));
    const hovertext = names.map((name, n) => `${plain(name)}, ${BACKENDS[backend].title}: ${times(x[n])} a copy`);
    const points = { mode: "markers", x, y: names.map((_, n) => n), customdata: names, hovertext };
    return x.some(Number.isFinite) && backendTrace(backend, points);
  });
  const yaxis = namesAxis(names, { range: [names.length - 0.4, -0.6] });
  const layout = { xaxis: ratioAxis(), yaxis, shapes: [uprightLine(1)], showlegend: true };
  return chart(traces.filter(Boolean), layout, 70 + 17 * names.length);
}

function workloadsView(run) {
  const backends = Object.keys(BACKENDS).filter(
    (backend) => !BACKENDS[backend].form || run.results.some((result) => result.backend === backend),
  );
  const rows = [...run.workloads.values()].map(({ name, family }) => {
    const [ours, peer] = [own(run, name), fastestPeer(run, name)];
    return [
      workloadLink(name),
      family,
      ...backends.map((backend) => timeCell(lookUp(run, name, backend), run)),
      number(overFloor(run, name, "tfuse"), times),
      ratioCell(ratio(ours, peer), verdict(peer, ours), times),
      number(ours?.launches),
      number(ours?.host_us, micro),
    ];
  });
  const titles = backends.map((backend) => `>${BACKENDS[backend].title}`);
  const all = table(
    ["Workload", "Family", ...titles, ">Over floor", ">Over fastest peer", ">Launches", ">Host µs"],
    rows,
  );
  const input = (event) => {
    for (const row of all.querySelectorAll("tbody tr")) {
      row.hidden = !`${row.cells[0].textContent} ${row.cells[1].textContent}`.includes(event.target.value.trim());
    }
  };
  const filter = h("input", { type: "search", placeholder: "Filter by name or family", "aria-label": "Filter", input });
  const names = judged(run).map((each) => each.name);
  const about =
    "The last four columns are tfuse's. Times in italics come from the nearest run that measured that peer.";
  return [
    names.length > 0 &&
      panel("GPU time over a copy's", "Further left is better. Click a point to open it.", dotChart(run, names)),
    panel("GPU microseconds", about, controls(filter), all),
  ];
}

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
  const xaxis = axis(plain(varied), { type: "log", tickvals: x, ticktext: x.map(String), tickangle: -45 });
  return chart(
    traces.filter(Boolean),
    { xaxis, yaxis: ratioAxis(), shapes: [levelLine(1)], showlegend: true },
    300,
    run,
  );
}

function sweepsView(chosen) {
  const [run, all] = latestWith(chosen, (each) => each.sweep);
  if (!run) return [panel("No sweep yet", null, h("pre", {}, `${DATA.command} run --suite sweep`))];
  const curves = new Map();
  for (const point of all.sort((a, b) => a.sweep[2] - b.sweep[2])) {
    const title = `${point.sweep[0]} by ${point.sweep[1]}`;
    curves.set(title, [...(curves.get(title) ?? []), point]);
  }
  const panels = [...curves]
    .sort(([a], [b]) => a.localeCompare(b))
    .map(([title, points]) => panel(title, null, sweepChart(run, points, points[0].sweep[1])));
  const source = run === chosen ? "" : ` ${chosen.name} has no sweep, so this is ${run.name}'s.`;
  return [
    h("div", {}, h("h1", {}, "Sweeps"), note(`GPU time over a copy's; a gap is a wrong or failed result.${source}`)),
    h("div", { class: "columns" }, panels),
  ];
}

function costView(run) {
  // For a library call the prediction is only a floor, so whole models would say nothing of the cost model.
  const results = run.results.filter((each) => each.predicted && each.median && each.family !== "model");
  if (!results.length) return [panel("No predictions", "This run has no timing of tfuse outside whole models.")];
  const miss = (result) => Math.max(result.median / result.predicted, result.predicted / result.median);
  const traces = [...new Set(results.map((each) => each.family))].map((family) => {
    const members = results.filter((each) => each.family === family);
    return {
      name: plain(family),
      mode: "markers",
      marker: family === "sweep" ? { size: 5, color: "#b4bcc8" } : { size: 8 },
      zorder: family === "sweep" ? 0 : 1,
      x: members.map((each) => each.predicted),
      y: members.map((each) => each.median),
      customdata: members.map((each) => each.workload),
      hovertext: members.map(
        (each) => `${plain(each.workload)}: ${micro(each.predicted)} predicted, ${micro(each.median)} measured`,
      ),
      hoverinfo: "text",
    };
  });
  const all = results.flatMap((each) => [each.predicted, each.median]);
  const ends = [Math.min(...all), Math.max(...all)];
  traces.push({ x: ends, y: ends, mode: "lines", line: DASHED, showlegend: false, hoverinfo: "skip" });
  const scale = { type: "log", dtick: "D2", minorloglabels: "complete" };
  const layout = { xaxis: axis("Predicted µs", scale), yaxis: axis("Measured µs", scale) };
  const rows = [...results]
    .sort((a, b) => miss(b) - miss(a))
    .slice(0, 16)
    .map((each) => [
      workloadLink(each.workload),
      number(each.predicted, micro),
      timeCell(each),
      number(each.median / each.predicted, times),
    ]);
  const close = results.filter((each) => miss(each) <= 1.2).length;
  const about = `${close} of ${results.length} are within 20%. The typical miss is ${times(geometricMean(results.map(miss)))}.`;
  return [
    columns(
      panel("Predicted against measured time", about, chart(traces, layout, 490)),
      panel(
        "The largest misses",
        "Above 1× the model is too hopeful.",
        table(["Workload", ">Predicted µs", ">Measured µs", ">Ratio"], rows),
      ),
    ),
  ];
}
