// Methods compared over several tasks.

function drawTasks() {
  // A study is offered while one of our methods in it is ticked.
  const isOffered = ({ hidden, methods, ourRuns }) => hidden.every((name) => state.hidden.includes(name)) &&
    methods.some((method) => isTicked(method) && (!ourRuns.length || ourRuns.includes(method.runs[0])));
  const { studies, problem } = view.content.tasks, offered = studies.filter(isOffered);
  say($("#tasks-problem"), problem, offered.length > 1 && words("studies", { count: offered.length }), !offered.length && !problem && words("noStudy"));
  $("#tasks-results").hidden = $("[name=study]").parentNode.hidden = !offered.length;
  if (!offered.length) return [];
  const chosen = fillSelect("study", offered.map(({ name }) => [name])), study = offered.find(({ name }) => name === chosen);
  const ticked = study.methods.filter(isTicked).map(({ name }) => name), { mostDrawn } = view.content;
  const drawn = study.methods.slice(0, mostDrawn).map(({ name }) => name), shown = drawn.filter((name) => ticked.includes(name));
  const colourOf = (method) => colour(drawn.toSorted().indexOf(method));

  // A table's rows of these methods, and its files with just those rows.
  const part = (name, methods) => {
    const { columns, caption, csv, latex } = study[name];
    const isShown = (line) => methods.includes(columns.method[line]) && (!columns.other || methods.includes(columns.other[line]));
    const lines = [...columns.method.keys()].filter(isShown), keep = (text, line) => isShown(line) && text;
    const rows = lines.map((line) => Object.fromEntries(Object.entries(columns).map(([column, values]) => [column, values[line]])));
    return { lines, rows, files: { subject: `${name} ${study.name}`, caption, csv: () => fileOf(csv, keep), latex: latex && (() => fileOf(latex, keep)) } };
  };
  fill($("#study-name"), study.name);
  say($("#tasks .verdict"), ticked.length > 1 && chosenVerdict(study.verdicts));
  fill($("#tasks-notes"), notesList(study.notes));
  for (const [id, name] of [["methods", "aggregates"], ["by-task", "tasks"]]) {
    const { lines, files } = part(name, ticked);
    fillSheet($(`#${id}`), study[name], lines);
    say($(`#${id}`).closest("figure").querySelector(".note"), files.caption);
    offerFiles($(`#${id}`), files);
  }
  say($("#most-methods"), shown.length < ticked.length && words("bestMethods", { shown: shown.length, all: ticked.length }));
  return [
    ...drawAggregates(part("aggregates", shown), colourOf), drawProfiles(part("profiles", shown), colourOf),
    drawImprovement(part("improvement", shown), colourOf), drawSeeds(part("scores", shown), study.taskNames, shown, colourOf),
  ];
}

// A row's value as a dot on its interval. The first row is at the top.
function plotIntervals(node, rows, column, { names, colourOf, ...layout }) {
  const traces = rows.map((row, i) => {
    const [value, low, high] = ["", "_low", "_high"].map((end) => row[column + end]), color = colourOf(row.method);
    return {
      type: "scatter", mode: "markers", x: [value], y: [i], marker: { color, size: 10 }, hovertemplate: "%{x:.3f}<extra></extra>",
      error_x: { ...errorBars([value], [low], [high]), color, thickness: 3 },
    };
  });
  return plot(node, traces, { ...layout, ...namedRows(node, names, { room: 24, scope: state.study }) });
}

function drawAggregates({ rows, files }, colourOf) {
  const { aggregates } = view.content, names = rows.map((row) => row.method);
  return chartsIn($("#aggregates"), aggregates.map(([column]) => column)).map((node, i) => {
    const [column, title] = aggregates[i];
    return plotIntervals(node, rows, column, { id: column, title, names, colourOf, x: { title: "Normalised score" }, files });
  });
}

function drawProfiles({ rows, files }, colourOf) {
  const traces = [...Map.groupBy(rows, (row) => row.method)].flatMap(([method, own]) => {
    const [x, y, low, high] = ["threshold", "share", "share_low", "share_high"].map((name) => own.map((row) => row[name]));
    const color = colourOf(method), more = { ...named(method), hovertemplate: "%{y:.0%} above %{x:.2f}", ...entry(method) };
    return [band(x, low, high, color, entry(method)), line(x, y, { color, width: 2 }, more)];
  });
  return plot($("#profiles"), traces, {
    id: "profiles", files, hasLegend: true, x: { title: "Normalised score τ" }, y: { title: "Share of seeds above τ", range: [-0.02, 1.02] },
  });
}

function drawImprovement({ rows, files }, colourOf) {
  $("#improvement").hidden = !rows.length;
  if (!rows.length) return;
  const even = { type: "line", x0: 0.5, x1: 0.5, yref: "paper", y0: 0, y1: 1, line: { color: GREY, width: 1, dash: "dash" } };
  return plotIntervals($("#improvement .chart"), rows, "probability", {
    id: "improvement", files, colourOf, shapes: [even], names: rows.map((row) => words("beats", { first: row.method, second: row.other })),
    x: { title: "Probability of improvement", range: [-0.03, 1.03], dtick: 0.25 },
  });
}

function drawSeeds({ rows, files }, tasks, methods, colourOf) {
  const layout = namedRows($("#seeds"), tasks, { room: 16 + 9 * methods.length }), reach = layout.y.range[0] - (tasks.length - 1);
  const traces = methods.map((method, m) => {
    const own = rows.filter((row) => row.method === method), shift = 1.4 * reach * ((m + 0.5) / methods.length - 0.5);
    return {
      type: "scatter", mode: "markers", ...named(method), ...entry(method), hovertemplate: "seed %{text}: %{customdata:.4~g}",
      x: own.map((row) => row.normalised), y: own.map((row) => tasks.indexOf(row.task) + shift),
      marker: { color: colourOf(method), opacity: 0.7, symbol: own.map((row) => (row.diverged ? "x" : "circle")) },
      text: own.map((row) => asText(row.seed)), customdata: own.map((row) => row.score),
    };
  });
  const stripe = (_, i) => (i % 2 ? [] : { type: "rect", xref: "paper", x0: 0, x1: 1, y0: i + reach - 1, y1: i + reach, layer: "below", fillcolor: "#f3f5f7", line: { width: 0 } });
  return plot($("#seeds"), traces, { id: "seeds", files, hasLegend: true, shapes: tasks.flatMap(stripe), x: { title: "Normalised score" }, ...layout });
}
