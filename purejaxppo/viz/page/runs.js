// Single runs: their state, their replays, and the history of a population. The best comes first.
//
// A replay is a video of one episode. A population is the members of population-based training.

const STEPS_AXIS = { title: "Environment steps", rangemode: "tozero" };

function tickRuns(names, isShown) {
  let hidden = state.hidden;
  for (const name of names) hidden = toggled(hidden, name, !isShown);
  return chooseAnew({ hidden });
}

// The names of the runs that can be ticked in the open tab.
function pickerRuns() {
  return state.across ? offeredRuns() : offeredRuns(envName());
}

// Draw the list of boxes in which the viewer ticks the runs to show.
function drawPicker() {
  const names = pickerRuns();
  const shown = names.filter((name) => !isHidden(name));
  $("#picker").hidden = names.length < 2 && shown.length === names.length;
  if (names.length && !shown.length) $("#picker").open = true;
  fill($("#picker summary"), words("picker", { shown: shown.length, all: names.length }));
  const labels = names.map((name) => {
    const box = element("input", { type: "checkbox", checked: !isHidden(name), "data-run": name });
    return element("label", { "data-key": name }, box, " ", name);
  });
  fill($("#picker span"), ...labels);
}

// Draw the table of the ticked runs, and the warnings about them.
function drawRuns() {
  const table = view.page.runsTable;
  const isShown = (line) => !isHidden(table.cells[line][0]); // the first cell is the run's name
  fillSheet($("#runs"), table, [...table.cells.keys()].filter(isShown));
  say($("#runs-note"), table.caption);
  offerFiles($("#runs"), {
    subject: "runs",
    caption: table.caption,
    csv: () => fileOf(table.csv, isShown),
    latex: () => fileOf(table.latex, isShown),
  });

  const inTableOrder = tickedRuns().toSorted((a, b) => a.first - b.first);
  const findings = inTableOrder.flatMap((run) => run.findings);
  fill($("#findings"), ...findings.map((sentence) => element("li", {}, sentence)));
}

// Offer the runs in a section's list, and return the chosen one. Without any, hide the section.
function chosenRun(section, runs) {
  $(`#${section}`).hidden = !runs.length;
  if (!runs.length) return null;
  const options = runs.map((run) => [run.name]);
  const chosen = fillSelect(section, options);
  $(`[name=${section}]`).hidden = view.page.runs.length < 2;
  return runs.find((run) => run.name === chosen);
}

// Show the chosen run's replay, and return that run, or null if there is none.
function drawReplay() {
  // A report holds its replays, whereas a dashboard can make one for any of our runs.
  const hasReplay = (run) => run.replay || (isDashboard() && !run.isOutside);
  const run = chosenRun("replay", tickedRuns().filter(hasReplay));
  if (!run) return null;
  const { image, text, member } = run.replay ?? liveReplay(run);

  const img = $("#replay img");
  img.hidden = !image;
  if (!image) img.removeAttribute("src");
  else if (img.src !== image) img.src = image;

  const sentences = [text];
  if (member === run.best) sentences.push(run.why);
  else if (member !== undefined) sentences.push(words("otherReplay", { member: run.best }));
  if (text.includes("greedily")) sentences.push(words("greedy"));
  say($("#replay .note"), sentences);
  return run;
}

function drawPopulation() {
  const populations = tickedRuns().filter((run) => run.pbt);
  const run = chosenRun("population", populations);
  if (!run) return [];
  const { note, orange, schedules } = run.pbt;
  say($("#population > .note"), note, orange);
  const ancestry = plotAncestry($("#ancestry"), run);
  const names = schedules.map(([name]) => name);
  const nodes = chartsIn($("#population .grid"), names);
  return [ancestry, ...schedules.map((schedule, i) => plotSchedule(nodes[i], run, schedule))];
}

// The style of the line that follows the best member's ancestors.
function ancestorStyle() {
  return { color: colour(1), width: 3 };
}

// One hyperparameter over training, with a line for each member.
function plotSchedule(node, run, [name, arrayByMember, csvHead]) {
  const steps = array(run.pbt.steps);
  const ancestors = array(run.pbt.lineage); // at each point, the best member's ancestor
  const lines = arrayByMember.map((index, member) => ({
    x: steps,
    y: array(index),
    text: `member ${member}`,
  }));
  const inherited = ancestors.map((member, point) => lines[member].y[point]);

  function csv() {
    let text = csvHead;
    for (const [member, { y }] of lines.entries()) {
      for (const [point, step] of steps.entries()) {
        const isAncestor = ancestors[point] === member;
        text += numbersLine([step, member, y[point], Number(isAncestor)]);
      }
    }
    return text;
  }

  // The shape "vh" draws steps, since a value holds until it is changed.
  const traces = [
    manyLinesTrace(lines, { color: GREY, shape: "vh" }, 0.35),
    lineTrace(
      steps,
      inherited,
      { ...ancestorStyle(), shape: "vh" },
      { hovertemplate: "%{y:.4~g}<extra></extra>" },
    ),
  ];
  return plot(node, traces, {
    id: `${name} of ${run.name}`,
    title: name,
    x: STEPS_AXIS,
    y: numberAxis(lines.flatMap((line) => line.y)),
    files: {
      subject: `schedule of ${name} in ${run.name}`,
      caption: `${words("schedule", { name, run: run.name })} ${run.pbt.orange}`,
      csv,
    },
  });
}

// Which member copied which. A segment is one member's training between two rounds of copying.
function plotAncestry(node, run) {
  const { name, size, best, pbt } = run;
  const columns = {};
  for (const [column, index] of Object.entries(pbt.tree)) columns[column] = array(index);
  const segments = columns.step.map((_, i) => rowAt(columns, i));

  // A copy takes no time, but upright arrows would cover each other, so they slant.
  const [shortest] = extent(segments.map(({ step, end }) => end - step));
  const slant = 0.6 * shortest;
  const diedOut = segments.filter((segment) => !segment.has_heirs);
  const others = segments.filter((segment) => segment.has_heirs && !segment.is_ancestor);
  const ancestors = segments.filter((segment) => segment.is_ancestor);
  const traces = [
    segmentsTrace(run, diedOut, slant, words("diedOut"), { color: "#c5cbd3", width: 1 }),
    segmentsTrace(run, others, slant, words("otherAncestors"), { color: colour(0), width: 1.5 }),
    segmentsTrace(run, ancestors, slant, words("ancestors", { member: best }), ancestorStyle()),
  ];

  node.style.height = `${Math.min(Math.max(240, 70 + 24 * size), 800)}px`;
  return plot(node, traces, {
    id: `ancestry of ${name}`,
    hasLegend: true,
    x: STEPS_AXIS,
    y: { title: "Member", range: [-0.5, size - 0.5], dtick: Math.ceil(size / 32) },
    files: {
      subject: `ancestry in ${name}`,
      caption: `${pbt.note} ${pbt.orange}`,
      csv: () => pbt.treeHead + segments.map((row) => numbersLine(Object.values(row))).join(""),
    },
  });
}

// One trace for some segments of the family tree. A segment is one member's training between two
// rounds of copying. It leads from the parent's row to the member's, and then along that row.
function segmentsTrace(run, segments, slant, label, { color, width }) {
  const lines = [];
  const arrowSizes = [];
  for (const { step, end, member, pbt_parent: parent } of segments) {
    const isCopy = member !== parent;
    lines.push({
      x: [step, step + slant, end],
      y: [parent, member, member],
      text: isCopy ? words("copied", { member, parent }) : `member ${member}`,
    });
    // There is a size for each of the three points, and one for the gap before the next line.
    arrowSizes.push(0, isCopy ? 6 + width : 0, 0, 0);
  }
  return {
    ...manyLinesTrace(lines, { color, width, backoff: 0 }, 1),
    mode: run.size > 64 ? "lines" : "lines+markers",
    marker: {
      symbol: "arrow",
      angleref: "previous",
      color,
      size: arrowSizes,
      opacity: 1,
      line: { width: 0 },
    },
    hovertemplate: "%{text}<extra></extra>",
    ...named(label),
    ...legendGroup(run.name, label),
  };
}
