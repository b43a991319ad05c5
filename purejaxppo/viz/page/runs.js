// Single runs: their state, their replays, and the history of a population. The best comes first.

function drawRuns() {
  const { runs, runsSheet } = view.page;
  fillSheet($("#runs"), runsSheet);
  offerFiles($("#runs"), { ...runsSheet, subject: "runs" });
  fill($("#findings"), ...runs.toSorted((a, b) => a.first - b.first).flatMap((run) => run.findings.map((sentence) =>
    element("li", {}, runs.length > 1 ? `${run.name}: ${sentence}` : sentence))));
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
  const run = chosenRun("replay", view.page.runs.filter((each) => each.replay || view.content.folder));
  if (!run) return null;
  const { image, text, member } = run.replay ?? liveReplay(run), img = $("#replay img");
  img.hidden = !image;
  if (!image) img.removeAttribute("src");
  else if (img.src !== image) img.src = image;
  const standing = member === run.best ? run.why : `The best is member ${run.best}, of which there is no replay yet.`;
  say($("#replay .note"), text, member !== undefined && standing);
  return run;
}

function drawPopulation() {
  const run = chosenRun("population", view.page.runs.filter((each) => each.pbt));
  if (!run) return [];
  const { pbt } = run, steps = array(pbt.steps), lineage = array(pbt.lineage);
  const strokes = `Each grey stroke is a copy, from a good member to a poor one${pbt.isThinned ? " (a sample of them)" : ""}.`;
  const score = view.page.members.score[run.first + run.best];
  const orange = `Orange follows the ancestors of member ${run.best}${score === null ? "" : `, which scores ${formatted(score)}`}. ${run.why}`.trim();
  say($("#population > .note"), strokes, orange, pbt.schedules.length > 0 && "A schedule shows the values that were used, after any annealing.");
  const bold = { color: colour(1), width: 3 }, x = { title: "Environment steps", rangemode: "tozero" };
  const names = pbt.schedules.map(([name]) => name);
  return [drawAncestry(run, bold, x, `${strokes} ${orange}`), ...chartsIn($("#population .grid"), names).map((node, i) => {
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
        caption: `The ${names[i]} that each member of ${run.name} used, in ${envName()}. ${orange}`,
        csv: () => [["step", "member", names[i], "is_ancestor_of_best"], ...lines.flatMap(rows)],
      },
    });
  })];
}

function drawAncestry({ name, size, best, pbt }, bold, x, caption) {
  const [at, parents, children] = pbt.copies.map(array), steps = array(pbt.steps), lineage = array(pbt.lineage);
  const strokes = at.map((step, i) => ({
    x: [step, step + pbt.every / 3], y: [parents[i], children[i]], text: `${children[i]} copied ${parents[i]}`,
  }));
  const path = [{ x: 0, y: lineage[0] }];
  lineage.forEach((member, i) => {
    if (i && member !== lineage[i - 1]) {
      const step = Math.ceil(steps[i - 1] / pbt.every) * pbt.every;
      path.push({ x: step, y: lineage[i - 1] }, { x: step + pbt.every / 3, y: member });
    }
  });
  path.push({ x: Math.max(steps.at(-1), path.at(-1).x), y: best });
  return plot($("#ancestry"), [
    bundle(strokes, { color: GREY }, strokes.length > 500 ? 0.3 : 0.7),
    line(path.map((p) => p.x), path.map((p) => p.y), bold, { hoverinfo: "y" }),
  ], {
    id: `ancestry of ${name}`, x, y: { title: "Member", range: [-0.5, size - 0.5], dtick: Math.ceil(size / 16) },
    files: {
      subject: `ancestry in ${name}`,
      caption: `Who copied whom in ${name}, in ${envName()}. ${caption}`,
      csv: () => [["step", "member", "pbt_parent"], ...at.map((step, i) => [step, children[i], parents[i]])],
    },
  });
}
