// Workloads that are groups of their own, such as those with matrix products.
"use strict";

/** A row for each group of names, and a column for each backend that has a figure. */
function meansTable(run, title, groups, format) {
  const mean = (names, backend) => geometricMean(names.map((name) => overFloor(run, name, backend)));
  const timed = (names, backend) => names.filter((name) => Number.isFinite(overFloor(run, name, backend))).length;
  const backends = Object.keys(BACKENDS).filter(
    (backend) => backend !== "copy" && groups.some(([, names]) => timed(names, backend)),
  );
  const rows = groups.map(([label, names]) => [
    label,
    ...backends.map((backend) => {
      const some = timed(names, backend) < names.length ? ` (${timed(names, backend)} of ${names.length})` : "";
      const results = names.flatMap((name) => [lookUp(run, name, backend), lookUp(run, name, "copy")]);
      return restingOn(
        run,
        results,
        number(mean(names, backend), (value) => format(value) + some),
      );
    }),
  ]);
  const titles = [title, ...backends.map((backend) => `>${BACKENDS[backend].title}`)];
  return [
    table(title.toLowerCase(), titles, rows),
    borrowedNote(
      run,
      groups.flatMap(([, names]) => names),
    ),
  ];
}

function familiesPanel(chosen, title, wanted) {
  const [run, members] = latestWith(chosen, wanted);
  if (!run) return null;
  const families = [...new Set(members.map((each) => each.family))];
  const namesIn = (family) => members.filter((each) => each.family === family).map((each) => each.name);
  const groups = families.map((family) => [family, namesIn(family)]);
  const about = `The floor is a copy or, if longer, the flops at a large library product's rate. From ${run.name}.`;
  return panel(`${title}: GPU time over the floor`, about, meansTable(run, title, groups, times));
}

const productsPanel = (run) => familiesPanel(run, "Products", hasProducts);
const apartPanel = (run) => familiesPanel(run, "Other suites", (each) => DATA.apart.includes(each.family));

function decoderPanel(chosen) {
  const [run, decoders] = latestWith(chosen, (each) => each.family === "decoder");
  if (!run) return null;
  const groups = decoders.map(({ name }) => [workloadLink(name, { run: run.id }), [name]]);
  const rates = meansTable(run, "Decoder", groups, (ratio) => `${fixed(100 / ratio, 0)}%`);
  return panel("One token: the weights' rate over a copy's", `Higher is better. From ${run.name}.`, rates);
}
