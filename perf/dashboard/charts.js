// The page's use of Plotly.
"use strict";

const pendingCharts = [];
const isNarrow = () => matchMedia("(max-width: 700px)").matches;
// In a narrow window, slanted labels run into each other and off the edge.
const upright = () => (isNarrow() ? { tickangle: -90 } : {});
// There the legend's entries also stand one above another.
const LEGEND_LINE_PX = 19;

/** Plotly reads tags in its labels. */
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const axis = (title, more = {}) => ({
  title: { text: title, standoff: 8 },
  gridcolor: "#edf0f4",
  zeroline: false,
  automargin: true,
  ...more,
});

const RATIO_TICKS = [0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10, 20, 50, 100];
const SPARSE_TICKS = [0.5, 1, 3, 10, 30, 100];
const ratioAxis = (ticks = RATIO_TICKS) =>
  axis("", { type: "log", tickvals: ticks, ticktext: ticks.map((tick) => `${tick}×`) });

/** An axis of names, which may repeat or look like numbers. Traces give positions on it. */
const namesAxis = (names, more = {}) =>
  axis("", {
    tickvals: names.map((_, n) => n),
    ticktext: names.map(plain),
    range: [-0.6, names.length - 0.4],
    ...more,
  });

const DASHED = { color: "#5d6879", width: 1, dash: "dash" };
const levelLine = (y) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: DASHED });
const uprightLine = (x) => ({ type: "line", yref: "paper", y0: 0, y1: 1, x0: x, x1: x, line: DASHED });

function backendTrace(backend, more) {
  const { title, color, symbol } = BACKENDS[backend];
  const ours = backend === "tfuse";
  const marker = { color, symbol, size: ours ? 9 : 7 };
  return {
    name: title,
    marker,
    line: { color, width: ours ? 2.5 : 1.3 },
    zorder: ours ? 1 : 0,
    hoverinfo: "text",
    ...more,
  };
}

/** `drawCharts` draws it once it is on the page. A click opens the workload in `customdata`, in `run` if given. */
function chart(traces, layout, height = 340, run = null) {
  const legend = isNarrow() && layout.showlegend ? LEGEND_LINE_PX * traces.length : 0;
  const element = h("div", { class: "chart", style: `height: ${height + legend}px` });
  const common = {
    margin: { l: 10, r: 14, t: 30, b: 10 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#1b2330" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    // Under a finger, a drag must scroll the page.
    dragmode: isNarrow() || matchMedia("(any-pointer: coarse)").matches ? false : "zoom",
  };
  pendingCharts.push(async () => {
    await Plotly.newPlot(element, traces, { ...common, ...layout }, { responsive: true, displayModeBar: false });
    element.on?.("plotly_click", ({ points: [point] }) => {
      if (point.customdata)
        location.hash = address({ view: "workload", workload: point.customdata, ...(run && { run: run.id }) });
    });
  });
  return element;
}

const drawCharts = () => Promise.all(pendingCharts.splice(0).map((draw) => draw()));
