// Single runs: their state, their replays, and the history of a population. The best comes first.

function tickRuns(names, isShown) {
  return chooseAnew({ hidden: names.reduce((list, name) => toggled(list, name, !isShown), state.hidden) });
}

function pickedRuns() {
  return offeredRuns(state.across ? "" : envName());
}

function drawPicker() {
  const names = pickedRuns(), shown = names.filter((name) => !state.hidden.includes(name));
  $("#picker").hidden = names.length < 2 && shown.length === names.length;
  if (names.length && !shown.length) $("#picker").open = true;
  fill($("#picker summary"), words("picker", { shown: shown.length, all: names.length }));
  fill($("#picker span"), ...names.map((name) =>
    element("label", { "data-key": name }, element("input", { type: "checkbox", checked: shown.includes(name), "data-run": name }), " ", name)));
}

function drawRuns() {
  const { runsTable: table } = view.page, isShown = (line) => !state.hidden.includes(table.cells[line][0]);
  const keep = (text, line) => isShown(line) && text;
  fillSheet($("#runs"), table, [...table.cells.keys()].filter(isShown));
  say($("#runs-note"), table.caption);
  offerFiles($("#runs"), { subject: "runs", caption: table.caption, csv: () => fileOf(table.csv, keep), latex: () => fileOf(table.latex, keep) });
  fill($("#findings"), ...tickedRuns().toSorted((a, b) => a.first - b.first).flatMap((run) => run.findings.map((sentence) => element("li", {}, sentence))));
}

// The run that a section's list has chosen among these. Without any, the section is hidden.
function chosenRun(name, runs) {
  $(`#${name}`).hidden = !runs.length;
  if (!runs.length) return null;
  const chosen = fillSelect(name, runs.map((run) => [run.name]));
  $(`[name=${name}]`).hidden = view.page.runs.length < 2;
  return runs.find((run) => run.name === chosen);
}

function drawReplay() {
  const run = chosenRun("replay", tickedRuns().filter((each) => each.replay || (view.content.folder && !each.isOutside)));
  if (!run) return null;
  const { image, text, member } = run.replay ?? liveReplay(run), img = $("#replay img");
  img.hidden = !image;
  if (!image) img.removeAttribute("src");
  else if (img.src !== image) img.src = image;
  const standing = member === run.best ? run.why : words("otherReplay", { member: run.best });
  say($("#replay .note"), text, member !== undefined && standing, text.includes("greedily") && words("greedy"));
  return run;
}

function drawPopulation() {
  const run = chosenRun("population", tickedRuns().filter((each) => each.pbt));
  if (!run) return [];
  const { pbt } = run, steps = array(pbt.steps), lineage = array(pbt.lineage);
  say($("#population > .note"), pbt.note, pbt.orange);
  const bold = { color: colour(1), width: 3 }, x = { title: "Environment steps", rangemode: "tozero" };
  const names = pbt.schedules.map(([name]) => name);
  return [drawAncestry(run, bold, x, `${pbt.note} ${pbt.orange}`), ...chartsIn($("#population .grid"), names).map((node, i) => {
    const lines = pbt.schedules[i][1].map((place, member) => ({ x: steps, y: array(place), text: `member ${member}` }));
    const own = lineage.map((member, point) => lines[member].y[point]);
    const rows = ({ y }, member) => steps.map((step, point) => [step, member, y[point], Number(lineage[point] === member)]);
    return plot(node, [
      bundle(lines, { color: GREY, shape: "vh" }, 0.35),
      line(steps, own, { ...bold, shape: "vh" }, { hovertemplate: "%{y:.4~g}<extra></extra>" }),
    ], {
      id: `${names[i]} of ${run.name}`, title: names[i], x, y: numberAxis(lines.flatMap((each) => each.y)),
      files: {
        subject: `schedule of ${names[i]} in ${run.name}`,
        caption: `${words("schedule", { name: names[i], run: run.name })} ${pbt.orange}`,
        csv: () => pbt.schedules[i][2] + lines.flatMap(rows).map(numbersLine).join(""),
      },
    });
  })];
}

function drawAncestry({ name, size, best, pbt }, bold, x, caption) {
  const columns = Object.entries(pbt.tree).map(([column, place]) => [column, array(place)]);
  const tree = columns[0][1].map((_, i) => Object.fromEntries(columns.map(([column, values]) => [column, values[i]])));
  // A copy takes no time, but upright arrows would cover each other.
  const [shortest] = extent(tree.map(({ step, end }) => end - step)), isCopy = (row) => row.member !== row.pbt_parent;
  const layer = (label, rows, { color, width }) => {
    const lines = rows.map((row) => ({
      x: [row.step, row.step + 0.6 * shortest, row.end], y: [row.pbt_parent, row.member, row.member],
      text: isCopy(row) ? words("copied", { member: row.member, parent: row.pbt_parent }) : `member ${row.member}`,
    }));
    const sizes = rows.flatMap((row) => [0, isCopy(row) ? 6 + width : 0, 0, 0]);
    const marker = { symbol: "arrow", angleref: "previous", color, size: sizes, opacity: 1, line: { width: 0 } };
    return { ...bundle(lines, { color, width, backoff: 0 }, 1), mode: size > 64 ? "lines" : "lines+markers", marker, hovertemplate: "%{text}<extra></extra>", ...named(label), ...entry(name, label) };
  };
  $("#ancestry").style.height = `${Math.min(Math.max(240, 70 + 24 * size), 800)}px`;
  return plot($("#ancestry"), [
    layer(words("diedOut"), tree.filter((row) => !row.has_heirs), { color: "#c5cbd3", width: 1 }),
    layer(words("otherAncestors"), tree.filter((row) => row.has_heirs && !row.is_ancestor), { color: colour(0), width: 1.5 }),
    layer(words("ancestors", { member: best }), tree.filter((row) => row.is_ancestor), bold),
  ], {
    id: `ancestry of ${name}`, hasLegend: true, x, y: { title: "Member", range: [-0.5, size - 0.5], dtick: Math.ceil(size / 32) },
    files: {
      subject: `ancestry in ${name}`,
      caption,
      csv: () => pbt.treeHead + tree.map((row) => numbersLine(Object.values(row))).join(""),
    },
  });
}
