// The view of the cost model: predicted against measured time.
"use strict";

const SYMBOLS = ["circle", "diamond", "square", "triangle-up"];

/** Hues are spread evenly over however many families there are. Neighbours also differ in lightness and shape. */
const familyMarker = (n, families) => ({
  size: 8,
  color: `hsl(${(215 + (360 * n) / families) % 360}, 70%, ${n % 2 ? 55 : 36}%)`,
  symbol: SYMBOLS[n % SYMBOLS.length],
});

function costView(run) {
  // For a library call the prediction is only a floor, so whole models would say nothing of the cost model.
  const results = run.results.filter((each) => each.predicted && each.median && each.family !== "model");
  if (!results.length) return [panel("No predictions", "This run has no timing of tfuse outside whole models.")];
  const miss = (result) => Math.max(result.median / result.predicted, result.predicted / result.median);
  const families = [...new Set(results.map((each) => each.family))];
  const traces = families.map((family, n) => {
    const members = results.filter((each) => each.family === family);
    return {
      name: plain(family),
      mode: "markers",
      marker: family === "sweep" ? { size: 5, color: "#b4bcc8" } : familyMarker(n, families.length),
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
        table("misses", ["Workload", ">Predicted µs", ">Measured µs", ">Ratio"], rows),
      ),
    ),
  ];
}
