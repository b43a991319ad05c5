// Methods compared over several tasks.
//
// A task is an environment with its options. A study is a set of methods that all have scores on
// the same tasks. The viewer ticks the runs to show. Outside scores come from another library or a
// paper.

function drawTasks() {
  const study = chosenStudy();
  if (!study) return [];
  const ticked = study.methods.filter(isTicked).map(({ name }) => name);
  const best = study.methods.slice(0, view.content.mostDrawn).map(({ name }) => name);
  const drawn = best.filter((name) => ticked.includes(name));
  // Colours go by the alphabet, so that a method keeps its colour when the ranking changes.
  const colourOf = (method) => colour(best.toSorted().indexOf(method));

  fill($("#study-name"), study.name);
  say($("#tasks .verdict"), ticked.length > 1 ? chosenVerdict(study.verdicts) : "");
  fill($("#tasks-notes"), notesList(study.notes));
  drawStudyTable($("#methods"), study, "aggregates", ticked);
  drawStudyTable($("#by-task"), study, "tasks", ticked);
  const counts = { shown: drawn.length, all: ticked.length };
  say($("#most-methods"), drawn.length < ticked.length ? words("bestMethods", counts) : "");
  return [
    ...drawAggregates(studyTable(study, "aggregates", drawn), colourOf),
    drawProfiles(studyTable(study, "profiles", drawn), colourOf),
    drawImprovement(studyTable(study, "improvement", drawn), colourOf),
    drawSeeds(studyTable(study, "scores", drawn), study.taskNames, drawn, colourOf),
  ];
}

// Offer the studies of the ticked runs in a list, and return the chosen one, or null.
function chosenStudy() {
  const { studies, problem } = view.content.tasks;
  const offered = studies.filter(isOffered);
  const sentences = [problem];
  if (offered.length > 1) sentences.push(words("studies", { count: offered.length }));
  if (!offered.length && !problem) sentences.push(words("noStudy"));
  say($("#tasks-problem"), sentences);

  $("#tasks-results").hidden = !offered.length;
  $("[name=study]").parentNode.hidden = !offered.length;
  if (!offered.length) return null;
  const options = offered.map(({ name }) => [name]);
  const chosen = fillSelect("study", options);
  return offered.find(({ name }) => name === chosen);
}

// A study is offered while the runs that it leaves out are unticked, and one of our methods in it
// is ticked. In a study of outside scores alone, any method counts.
function isOffered({ hidden, methods, ourRuns }) {
  if (!hidden.every(isHidden)) return false;
  const ticked = methods.filter(isTicked);
  if (!ourRuns.length) return ticked.length > 0;
  return ticked.some((method) => ourRuns.includes(method.runs[0]));
}

// The part of one of a study's tables that is about these methods: the indices of its `lines`,
// the same as `rows`, and `files` with just those.
function studyTable(study, name, methods) {
  const { columns, caption, csv, latex } = study[name];
  function isShown(line) {
    if (columns.other && !methods.includes(columns.other[line])) return false;
    return methods.includes(columns.method[line]);
  }
  const lines = [...columns.method.keys()].filter(isShown);
  const rows = lines.map((line) => rowAt(columns, line));
  const files = { subject: `${name} ${study.name}`, caption, csv: () => fileOf(csv, isShown) };
  if (latex) files.latex = () => fileOf(latex, isShown);
  return { lines, rows, files };
}

function drawStudyTable(table, study, name, methods) {
  const { lines, files } = studyTable(study, name, methods);
  fillSheet(table, study[name], lines);
  say(table.closest("figure").querySelector(".note"), files.caption);
  offerFiles(table, files);
}

// Draw each row's value in `column` as a dot on its interval. The first row is at the top.
function plotIntervals(node, rows, column, { names, colourOf, ...options }) {
  const traces = rows.map((row, i) => {
    const value = row[column];
    const bars = errorBars([value], [row[`${column}_low`]], [row[`${column}_high`]]);
    const color = colourOf(row.method);
    return {
      type: "scatter",
      mode: "markers",
      x: [value],
      y: [i],
      marker: { color, size: 10 },
      hovertemplate: "%{x:.3f}<extra></extra>",
      error_x: { ...bars, color, thickness: 3 },
    };
  });
  const layout = namedRows(node, names, { room: 24, scope: state.study });
  return plot(node, traces, { ...options, ...layout });
}

// Draw a chart for each statistic over tasks, such as the median, with a row for each method.
function drawAggregates({ rows, files }, colourOf) {
  const { aggregates } = view.content;
  const names = rows.map((row) => row.method);
  const columns = aggregates.map(([column]) => column);
  const nodes = chartsIn($("#aggregates"), columns);
  return aggregates.map(([column, title], i) => {
    const options = { id: column, title, names, colourOf, x: { title: "Normalised score" }, files };
    return plotIntervals(nodes[i], rows, column, options);
  });
}

// Draw a curve for each method: the share of its seeds above each normalised score.
function drawProfiles({ rows, files }, colourOf) {
  const traces = [];
  for (const [method, points] of Map.groupBy(rows, (row) => row.method)) {
    const x = points.map((point) => point.threshold);
    const y = points.map((point) => point.share);
    const low = points.map((point) => point.share_low);
    const high = points.map((point) => point.share_high);
    const color = colourOf(method);
    const shared = legendGroup(method);
    const more = { ...named(method), hovertemplate: "%{y:.0%} above %{x:.2f}", ...shared };
    traces.push(bandTrace(x, low, high, color, shared));
    traces.push(lineTrace(x, y, { color, width: 2 }, more));
  }
  return plot($("#profiles"), traces, {
    id: "profiles",
    files,
    hasLegend: true,
    x: { title: "Normalised score τ" },
    y: { title: "Share of seeds above τ", range: [-0.02, 1.02] },
  });
}

// Draw, for each pair of methods, the chance that a seed of one beats a seed of the other.
function drawImprovement({ rows, files }, colourOf) {
  $("#improvement").hidden = !rows.length;
  if (!rows.length) return;
  const evenOdds = {
    type: "line",
    x0: 0.5,
    x1: 0.5,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: GREY, width: 1, dash: "dash" },
  };
  return plotIntervals($("#improvement .chart"), rows, "probability", {
    id: "improvement",
    files,
    colourOf,
    shapes: [evenOdds],
    names: rows.map((row) => words("beats", { first: row.method, second: row.other })),
    x: { title: "Probability of improvement", range: [-0.03, 1.03], dtick: 0.25 },
  });
}

// A row for each task, with a dot for each seed. Within a row, each method has its own height.
function drawSeeds({ rows, files }, tasks, methods, colourOf) {
  const layout = namedRows($("#seeds"), tasks, { room: 16 + 9 * methods.length });
  const halfRoom = layout.y.range[0] - (tasks.length - 1); // in the units of the y axis
  const traces = methods.map((method, i) => {
    const seeds = rows.filter((row) => row.method === method);
    const shift = 1.4 * halfRoom * ((i + 0.5) / methods.length - 0.5);
    return {
      type: "scatter",
      mode: "markers",
      ...named(method),
      ...legendGroup(method),
      hovertemplate: "seed %{text}: %{customdata:.4~g}",
      x: seeds.map((row) => row.normalised),
      y: seeds.map((row) => tasks.indexOf(row.task) + shift),
      marker: {
        color: colourOf(method),
        opacity: 0.7,
        symbol: seeds.map((row) => (row.diverged ? "x" : "circle")),
      },
      text: seeds.map((row) => asText(row.seed)),
      customdata: seeds.map((row) => row.score),
    };
  });

  const stripes = [];
  for (let task = 0; task < tasks.length; task += 2) {
    stripes.push({
      type: "rect",
      xref: "paper",
      x0: 0,
      x1: 1,
      y0: task + halfRoom - 1,
      y1: task + halfRoom,
      layer: "below",
      fillcolor: "#f3f5f7",
      line: { width: 0 },
    });
  }
  return plot($("#seeds"), traces, {
    id: "seeds",
    files,
    hasLegend: true,
    shapes: stripes,
    x: { title: "Normalised score" },
    ...layout,
  });
}
