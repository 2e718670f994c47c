// The views of one run: the overview, and every workload.
"use strict";

const card = (title, figure, tone, about) =>
  h("section", {}, h("h2", {}, title), h("div", { class: `figure ${tone}` }, figure), note(about));

function standing(run, peer) {
  const pairs = judged(run).map(({ name }) => difference(name, lookUp(run, name, peer), own(run, name)));
  const timed = pairs.filter((pair) => Number.isFinite(pair.ratio));
  const tally = (wanted) => timed.filter((pair) => pair.verdict === wanted).length;
  const speedup = 1 / geometricMean(timed.map((pair) => pair.ratio));
  const from = new Set(
    lenders(
      run,
      timed.map((pair) => pair.before),
    ).map((result) => result.run.name),
  );
  return { peer, from: [...from], speedup, ahead: tally("faster"), level: tally("same"), behind: tally("slower") };
}

function standingCard({ peer, from, speedup, ahead, level, behind }) {
  const title = `Against ${BACKENDS[peer].title}`;
  if (!Number.isFinite(speedup)) return card(title, "–", "", "not measured");
  const [figure, tone] = speedup >= 1 ? [`${times(speedup)} faster`, "good"] : [`${times(1 / speedup)} slower`, "bad"];
  const tally = `${ahead} ahead, ${level} level, ${behind} behind`;
  if (!from.length) return card(title, figure, tone, tally);
  return card(title, figure, `${tone} borrowed`, [
    tally,
    h("div", { class: "borrowed" }, `its times from ${from.join(", ")}`),
  ]);
}

function headline(standings, changes) {
  const measured = standings.filter((each) => Number.isFinite(each.speedup));
  const [closest] = measured.sort((a, b) => a.speedup - b.speedup);
  const place = !closest
    ? "No peer has been measured on these workloads."
    : closest.speedup < 1
      ? `tfuse is behind ${BACKENDS[closest.peer].title} on average.`
      : `tfuse is ahead of ${measured.length === PEERS.length ? "every peer" : BACKENDS[closest.peer].title} on average.`;
  const regressed = workloadsAmong(changes.filter(isRegression));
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
  const regressed = workloadsAmong(changes.filter(isRegression));
  if (!compared.length && !regressed) return card("Regressions", "–", "", "no earlier run to compare with");
  const since = new Set(compared.map((each) => each.before.run.name));
  const title = `Regressions${since.size === 1 ? ` since ${[...since][0]}` : ""}`;
  const improved = workloadsAmong(changes.filter((each) => each.verdict === each.figure.fall));
  return card(
    title,
    String(regressed || "None"),
    regressed ? "bad" : "good",
    `${workloadsAmong(compared)} compared, ${improved} improved`,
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
  const layout = { xaxis: namesAxis(families, { showgrid: false, ...upright() }), yaxis, shapes: [levelLine(1)] };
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
      overPeerCell(run, each.name),
      floorCell(run, each.name, "tfuse"),
    ]);
  return rows.length
    ? table("weakest", ["Workload", ">tfuse µs", ">Fastest peer µs", ">Over peer", ">Over copy"], rows)
    : note("No peer has been measured.");
}

function overview(run) {
  const names = [...run.workloads.keys()].filter((name) => own(run, name));
  const changes = names.flatMap((name) => differences(name, previous(run, name), own(run, name)));
  const alarms = changes.filter((each) => isRegression(each) || each.verdict === "still broken").sort(worstFirst);
  const standings = PEERS.map((peer) => standing(run, peer));
  const counted = judged(run).map((each) => each.name);
  const floors = counted.map((name) => overFloor(run, name, "tfuse")).filter(Number.isFinite);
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
    alarms.length > 0 && panel("Needs attention", null, differenceTable("attention", alarms)),
    judged(run).length > 0 &&
      columns(
        panel(
          "GPU time over a copy's",
          "A copy moves each input and output once. Lower is better.",
          familyChart(run),
          borrowedNote(run, counted, [...PEERS, "copy"]),
        ),
        panel(
          "Where tfuse is weakest",
          "Its GPU time over the fastest peer's. Italics are from another run.",
          weakestTable(run),
        ),
      ),
    productsPanel(run),
    apartPanel(run),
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
  const layout = {
    xaxis: ratioAxis(isNarrow() ? SPARSE_TICKS : RATIO_TICKS),
    yaxis,
    shapes: [uprightLine(1)],
    showlegend: true,
  };
  return chart(traces.filter(Boolean), layout, 70 + 17 * names.length);
}

function workloadsView(run) {
  const backends = Object.keys(BACKENDS).filter(
    (backend) => !BACKENDS[backend].form || run.results.some((result) => result.backend === backend),
  );
  const rows = [...run.workloads.values()].map(({ name, family }) => [
    workloadLink(name),
    family,
    ...backends.map((backend) => timeCell(lookUp(run, name, backend), run)),
    floorCell(run, name, "tfuse"),
    overPeerCell(run, name),
    number(own(run, name)?.launches),
    number(own(run, name)?.host_us, micro),
  ]);
  const titles = backends.map((backend) => `>${BACKENDS[backend].title} µs`);
  const more = [">Over floor", ">Over fastest peer", ">Launches", ">Host µs"];
  const all = table("workloads", ["Workload", "Family", ...titles, ...more], rows);
  const names = judged(run).map((each) => each.name);
  const about =
    "The last four columns are tfuse's. Figures in italics rest on the nearest run that measured that peer.";
  return [
    names.length > 0 &&
      panel(
        "GPU time over a copy's",
        "Further left is better. Click a point to open it.",
        dotChart(run, names),
        borrowedNote(run, names, [...PEERS, "copy"]),
      ),
    panel("GPU time", about, controls(filterFor(all, "Filter by name or family")), all),
  ];
}
