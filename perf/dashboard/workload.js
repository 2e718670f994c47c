// The view of one workload: its figures, history, plan and kernels, and how those changed.
"use strict";

const CONTEXT_LINES = 3;

/** [mark, line] pairs, by the longest common subsequence. */
function diffLines(old, now) {
  const common = Array.from({ length: old.length + 1 }, () => new Uint16Array(now.length + 1));
  for (let i = old.length - 1; i >= 0; i--) {
    for (let j = now.length - 1; j >= 0; j--) {
      common[i][j] = old[i] === now[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const lines = [];
  for (let i = 0, j = 0; i < old.length || j < now.length;) {
    if (old[i] === now[j]) (lines.push([" ", old[i++]]), j++);
    else if (j === now.length || (i < old.length && common[i + 1][j] >= common[i][j + 1])) lines.push(["-", old[i++]]);
    else lines.push(["+", now[j++]]);
  }
  return lines;
}

function diffBlock(old, now) {
  const lines = diffLines(old, now);
  const near = (n) => lines.slice(Math.max(n - CONTEXT_LINES, 0), n + CONTEXT_LINES + 1).some(([mark]) => mark !== " ");
  const shown = lines.map(([mark, line], n) =>
    near(n)
      ? tinted({ "+": "added", "-": "removed" }[mark], `${mark} ${line}`)
      : n > 0 && near(n - 1) && tinted("skipped", "  ⋯"),
  );
  return shown.some(Boolean) ? h("pre", { class: "diff" }, shown) : note("The plan and the kernels are the same.");
}

const segmentTitle = (segment) =>
  `${segment.kind}: ${segment.ops.join(", ")}${segment.count > 1 ? ` (×${segment.count})` : ""}`;

const planLines = (result) =>
  result.segments.flatMap((segment) => [
    `# ${segmentTitle(segment)}`,
    ...segment.schedules.map((schedule) => `# ${schedule}`),
    ...sourceOf(segment).split("\n"),
  ]);

function figuresTable(run, name) {
  const results = Object.keys(BACKENDS)
    .map((backend) => lookUp(run, name, backend))
    .filter(Boolean);
  const seconds = (value) => number(value, (each) => fixed(each, 1));
  const rows = results.map((result) => {
    const { low, high } = bandOf(result, GPU) ?? {};
    const measured = [
      number(result.launches),
      number(result.host_us, micro),
      seconds(result.cold_compile_s),
      seconds(result.warm_compile_s),
      megabytes(result.peak_bytes),
      number(result.error, (error) => error.toExponential(1)),
    ];
    return [
      BACKENDS[result.backend].title,
      timeCell(result, run),
      restingOn(
        run,
        [result],
        number(high - low, () => `${micro(low)} – ${micro(high)}`),
      ),
      floorCell(run, name, result.backend),
      ...measured.map((item) => restingOn(run, [result], item)),
    ];
  });
  const titles = [
    "GPU µs",
    "Noise band µs",
    "Over floor",
    "Launches",
    "Host µs",
    "Cold compile s",
    "Warm compile s",
    "Peak MB",
    "Relative error",
  ];
  const complaints = results
    .filter((result) => result.message)
    .map((result) => h("pre", { class: "bad" }, `${BACKENDS[result.backend].title}: ${result.message}`));
  const figures = table("figures", ["Backend", ...titles.map((title) => `>${title}`)], rows);
  return [figures, borrowedNote(run, [name]), ...complaints];
}

function planPanel(result, title = "Plan and kernels") {
  const plans = [...new Set(result.segments.map((segment) => segment.plan))];
  const details = (segment) => {
    const figures = `${count(segment.launches, "kernel")}, ${fixed(segment.bytes / 1e6, 1)} MB, predicted ${micro(segment.predicted_us)} µs`;
    return h(
      "details",
      { open: result.segments.length <= 2 },
      h("summary", {}, segmentTitle(segment), " ", tinted("note", figures)),
      note(segment.reason),
      segment.schedules.length > 0 && h("pre", {}, segment.schedules.join("\n")),
      h("pre", { class: "source" }, sourceOf(segment)),
    );
  };
  const parts = plans.map((plan) => [
    plans.length > 1 && h("h3", {}, plans.length === 2 ? ["Forward", "Backward"][plans.indexOf(plan)] : `Plan ${plan}`),
    result.segments.filter((segment) => segment.plan === plan).map(details),
  ]);
  return panel(title, `${micro(result.predicted)} µs predicted in all.`, ...parts);
}

function profilePanel(run, name) {
  const results = ["tfuse", "tfuse-auto", ...PEERS]
    .map((backend) => lookUp(run, name, backend))
    .filter((result) => result?.kernels.length);
  const lists = results.map((result) => {
    const rows = result.kernels.map((kernel) => [
      h("code", {}, kernel.name),
      number(kernel.launches),
      number(kernel.us, micro),
    ]);
    const from = result.run !== run && tinted("borrowed", `, from ${result.run.name}`);
    const title = h("summary", {}, BACKENDS[result.backend].title, from);
    return h(
      "details",
      { open: result.backend === "tfuse" && rows.length < 20 },
      title,
      table(`kernels.${result.backend}`, ["Kernel", ">Launches", ">GPU µs"], rows),
    );
  });
  return (
    lists.length > 0 &&
    panel("What ran on the GPU", "One call under the profiler, with the L2 cache as the last call left it.", lists)
  );
}

function changesPanel(run, name) {
  const base = baseOf(previous(run, name)?.run ?? comparableTo(run).find((other) => other !== run));
  if (!base) return null;
  const [before, after] = [own(base, name), own(run, name)];
  const about = differences(name, before, after)
    .filter((each) => Number.isFinite(each.ratio) && (each.figure === GPU || each.verdict !== "same"))
    .map(({ figure, ratio, verdict }) => {
      const [old, now] = [before, after].map((result) => withUnit(figure)(valueOf(result, figure)));
      return h("div", {}, `${figure.title}: ${old} → ${now} (${percent(ratio)}), `, verdictCell(verdict));
    });
  const body = before?.segments.length
    ? diffBlock(planLines(before), planLines(after))
    : note(`${base.name} has no plan for it.`);
  return panel(`Changes from ${base.name} to ${run.name}`, about, controls(basePicker(run, base)), body);
}

function workloadView(run) {
  const name = state().get("workload");
  const workload = run.workloads.get(name);
  if (!workload)
    return [panel(`${run.name} did not measure ${name}`, null, link("All workloads", { view: "workloads" }))];
  const ours = own(run, name);
  const { bytes: moved, flops_us: multiplying } = lookUp(run, name, "copy") ?? {};
  const least = [
    moved && `${fixed(moved / 1e6, 1)} MB at the least`,
    multiplying && `${micro(multiplying)} µs of flops`,
  ];
  const about = [workload.family, ...least, run.id].filter(Boolean).join(" · ");
  const shifts = shiftsOf(run).filter((shift) => shift.workload === name);
  const quoted = /^\w+$/.test(run.commit) ? run.commit : `'${run.commit.replaceAll("'", "'\\''")}'`;
  return [
    h("div", {}, h("h1", {}, name), note(about)),
    panel("Side by side", null, figuresTable(run, name)),
    ours && panel("Reproduce", null, commandBlock(`git checkout ${quoted}\n${ours.command}`)),
    seriesOf(run).length > 1 &&
      panel(
        "History",
        null,
        controls(historyControls()),
        historyChart(run, name),
        shifts.length > 0 && shiftTable(shifts),
      ),
    ours?.segments.length > 0 && changesPanel(run, name),
    ours?.segments.length > 0 && planPanel(ours),
    ...[...workload.results.values()]
      .filter((result) => BACKENDS[result.backend]?.form && result.segments.length)
      .map((result) => planPanel(result, `Plan and kernels of ${BACKENDS[result.backend].title}`)),
    profilePanel(run, name),
  ];
}
