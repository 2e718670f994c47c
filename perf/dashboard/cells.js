// How figures are written.
"use strict";

const fixed = (value, digits) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const micro = (us) => fixed(us, us < 1000 ? 1 : 0);
const times = (ratio) => `${fixed(ratio, 2)}×`;
const percent = (ratio) => `${ratio < 1 ? "−" : "+"}${fixed(Math.abs(ratio - 1) * 100, 1)}%`;
const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const number = (value, format = String) => (Number.isFinite(value) ? cell(value, format(value)) : null);
const megabytes = (bytes) => number(bytes, (value) => fixed(value / 1e6, 1));
const withUnit = (figure) => (value) => `${fixed(value, value < 1000 ? figure.digits : 0)} ${figure.unit}`;

const lenders = (run, results) => [...new Set(results.filter((each) => each && each.run !== run))];

/** The cell, in italics if any of the results that it rests on is not `run`'s own. */
function restingOn(run, results, item) {
  const names = new Set(lenders(run, results).map((result) => result.run.name));
  if (!item || !names.size) return item;
  return cell(item.sortsBy, h("span", { class: "borrowed", title: `from ${[...names].join(", ")}` }, item.content));
}

/** Says which backends' figures for these workloads are from other runs. */
function borrowedNote(run, names, backends = Object.keys(BACKENDS)) {
  const parts = backends.flatMap((backend) => {
    const results = names.map((name) => lookUp(run, name, backend));
    const from = new Set(lenders(run, results).map((result) => result.run.name));
    return from.size ? [`${BACKENDS[backend].title} from ${[...from].join(", ")}`] : [];
  });
  return parts.length > 0 && h("div", { class: "note borrowed" }, `Borrowed from other runs: ${parts.join("; ")}.`);
}

/** A result's figure, or why it has none. */
function figureCell(result, figure, format = withUnit(figure)) {
  if (!result || result.status === "ok") return number(valueOf(result, figure), format);
  return cell(null, h("span", { class: "bad", title: result.message }, result.status));
}

const timeCell = (result, run = result?.run) => restingOn(run, [result], figureCell(result, GPU, micro));

const TONES = {
  broke: "bad",
  slower: "bad",
  larger: "bad",
  "still broken": "bad",
  faster: "good",
  smaller: "good",
  fixed: "good",
};
const verdictCell = (verdict) => tinted(TONES[verdict], verdict);
const ratioCell = (ratio, verdict, format) => number(ratio, (value) => tinted(TONES[verdict], format(value)));

const floorCell = (run, name, backend) =>
  restingOn(run, [lookUp(run, name, backend), lookUp(run, name, "copy")], number(overFloor(run, name, backend), times));

/** tfuse's time over the fastest peer's. */
function overPeerCell(run, name) {
  const [ours, peer] = [own(run, name), fastestPeer(run, name)];
  return restingOn(run, [peer], ratioCell(ratio(ours, peer), verdict(peer, ours), times));
}
