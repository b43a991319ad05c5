// Methods compared over all tasks.

function drawTasks() {
  const choices = view.content.tasks, chosen = fillSelect("methods", choices.map(({ name }) => [name]));
  const found = choices.find(({ name }) => name === chosen);
  say($("#tasks-problem"), found.problem);
  $("#tasks-results").hidden = $("[name=methods]").parentNode.hidden = Boolean(found.problem);
  if (found.problem) return [];
  // A chart saves the methods that it shows.
  const files = ({ caption, columns, records, latex }, subject, isShown = () => true) => ({
    caption, latex: latex && (() => latex), subject: `${subject} by ${chosen} over ${found.tasks.length} tasks`,
    csv: () => [columns, ...records.filter((record) => isShown(record[columns.indexOf("method")]))],
  });
  const rowsOf = ({ columns, records }) => records.map((record) => Object.fromEntries(columns.map((name, i) => [name, record[i]])));
  const most = view.content.mostDrawn, isDrawn = (method) => found.methods.indexOf(method) < most;
  const isUnmuted = (method) => isDrawn(method) && entry(method).visible === true;
  say($("#tasks-interval"), `Each interval is a ${found.interval} over the seeds of these tasks. The optimality gap is the mean shortfall from 1, so lower is better.`);
  say($("#tasks-note"), `The ${found.tasks.length} tasks are ${quoted(found.tasks, 8)}.`, found.notes);
  for (const [id, sheet, subject, keys] of [["methods", found.aggregatesSheet, "aggregates", 1], ["by-task", found.tasksSheet, "scores", 2]]) {
    fillSheet($(`#${id}`), sheet, keys);
    offerFiles($(`#${id}`), files(sheet, subject));
  }
  const colourOf = (method) => colour(found.methods.toSorted((a, b) => isDrawn(b) - isDrawn(a) || a.localeCompare(b)).indexOf(method));
  say($("#most-methods"), found.methods.length > most && `The charts show the best ${most} of ${found.methods.length} methods.`);
  return [
    ...drawAggregates(rowsOf(found.aggregatesSheet).slice(0, most), colourOf, (title) => files(found.aggregatesSheet, title.toLowerCase(), isDrawn)),
    drawProfiles(rowsOf(found.profilesSheet), colourOf, files(found.profilesSheet, "performance profiles", isUnmuted)),
    drawImprovement(rowsOf(found.improvementSheet), colourOf, files(found.improvementSheet, "probability of improvement")),
    drawSeeds(rowsOf(found.scoresSheet), found, colourOf, files(found.scoresSheet, "normalised seeds", isUnmuted)),
  ];
}

// A row's value as a dot on its interval. The first row is at the top.
function plotIntervals(node, rows, column, { names, colourOf, ...layout }) {
  const traces = rows.map((row, i) => {
    const [value, low, high] = ["", "_low", "_high"].map((end) => row[column + end]), color = colourOf(row.method);
    const interval = low === null ? "" : ` (${formatted(low)} to ${formatted(high)})`;
    return {
      type: "scatter", mode: "markers", x: [value], y: [i], marker: { color, size: 10 },
      error_x: { ...errorBars([value], [low], [high]), color, thickness: 3 },
      text: [asText(`${names[i]}: ${formatted(value)}${interval}`)], hoverinfo: "text",
    };
  });
  return plot(node, traces, { ...layout, ...namedRows(node, names, { room: 24, scope: state.methods }) });
}

function drawAggregates(rows, colourOf, files) {
  const { aggregates } = view.content, names = rows.map((row) => row.method);
  return chartsIn($("#aggregates"), aggregates.map(([column]) => column)).map((node, i) => {
    const [column, title] = aggregates[i];
    return plotIntervals(node, rows, column, { id: column, title, names, colourOf, x: { title: "Normalised score" }, files: files(title) });
  });
}

function drawProfiles(rows, colourOf, files) {
  const traces = [...new Set(rows.map((row) => row.method))].flatMap((method) => {
    const own = rows.filter((row) => row.method === method), color = colourOf(method);
    const [x, y, low, high] = ["threshold", "share", "share_low", "share_high"].map((name) => own.map((row) => row[name]));
    const more = { ...named(method), hovertemplate: "%{y:.0%} above %{x:.2f}", ...entry(method) };
    return [band(x, low, high, color, entry(method)), line(x, y, { color, width: 2 }, more)];
  });
  return plot($("#profiles"), traces, {
    id: "profiles", files, hasLegend: true, x: { title: "Normalised score τ" }, y: { title: "Share of seeds above τ", range: [-0.02, 1.02] },
  });
}

function drawImprovement(rows, colourOf, files) {
  $("#improvement").hidden = !rows.length;
  if (!rows.length) return;
  const even = { type: "line", x0: 0.5, x1: 0.5, yref: "paper", y0: 0, y1: 1, line: { color: GREY, width: 1, dash: "dash" } };
  return plotIntervals($("#improvement .chart"), rows, "probability", {
    id: "improvement", files, colourOf, shapes: [even], names: rows.map((row) => `“${row.method}” beats “${row.other}”`),
    x: { title: "Probability of improvement", range: [-0.03, 1.03], dtick: 0.25 },
  });
}

function drawSeeds(rows, { tasks, methods }, colourOf, files) {
  const shown = methods.slice(0, view.content.mostDrawn), layout = namedRows($("#seeds"), tasks, { room: 16 + 9 * shown.length });
  const reach = layout.y.range[0] - (tasks.length - 1);
  const traces = shown.map((method, m) => {
    const own = rows.filter((row) => row.method === method), shift = 1.4 * reach * ((m + 0.5) / shown.length - 0.5);
    return {
      type: "scatter", mode: "markers", ...named(method), ...entry(method), hoverinfo: "text",
      x: own.map((row) => row.normalised), y: own.map((row) => tasks.indexOf(row.task) + shift),
      marker: { color: colourOf(method), opacity: 0.7, symbol: own.map((row) => (row.diverged ? "x" : "circle")) },
      text: own.map((row) => asText(`${method}, seed ${row.seed}: ${row.diverged ? "diverged" : formatted(row.score)}`)),
    };
  });
  const stripe = (_, i) => (i % 2 ? [] : { type: "rect", xref: "paper", x0: 0, x1: 1, y0: i + reach - 1, y1: i + reach, layer: "below", fillcolor: "#f3f5f7", line: { width: 0 } });
  return plot($("#seeds"), traces, {
    id: "seeds", files, hasLegend: true, shapes: tasks.flatMap(stripe),
    x: { title: "Normalised score" }, ...layout,
  });
}
