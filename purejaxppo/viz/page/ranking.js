// Each leaderboard's methods in the order of their scores, and which beats which.

function drawRanking(groups) {
  const colours = new Map(groups.map((group) => [group.key, group.colour])), found = boards();
  say($("#ranked-apart"), found.length > 1 && !grouping().name && words("rankedApart"));
  say($("#ranking-note"), view.page.groupings.find(({ name }) => name === state.by)?.objection);
  fill($("#ranking"), ...found.map((board) => {
    const table = element("table"), verdict = board.rows.length > 1 ? chosenVerdict(board.verdicts) : "";
    fillTable(table, rankingColumns(board, colours), board.rows, (row) => row.key);
    return element(
      "figure", { "data-key": board.rows.map((row) => row.key).sort()[0] + board.steps },
      element("h3", {}, board.heading),
      element("p", { class: "verdict", hidden: !verdict }, verdict),
      element("div", { class: "scroll" }, table),
      element("p", { class: "note" }, board.caption),
      notesList(board.notes),
      element("div", { class: "save" }, ...saveButtons("ranking", ["CSV", "SVG", "LaTeX"])),
    );
  }));
  found.forEach((board, i) => offerFiles($("#ranking").children[i].querySelector("table"), {
    subject: `ranking ${state.by} ${state.statistic}`, caption: board.caption, csv: () => rankingFile(board),
    latex: () => fileOf(board.latex, (text, line) => board.rows.some((row) => row.line === line) && text),
  }));
}

function rankingFile(board) {
  const { rank, beats } = view.content.files, shown = new Map(board.rows.map((row) => [row.line, row]));
  const filled = (text, row) => text.replace(rank, row.rank ?? "").replace(beats, chanceOf(board, row)?.[0] ?? "");
  return fileOf(board.csv, (text, line) => shown.has(line) && filled(text, shown.get(line)));
}

// That a seed of this row beats one of the first row: a number, and its text.
function chanceOf({ firsts, rows }, row) {
  return row.rank ? row.beats[firsts.indexOf(rows.find(({ rank }) => rank).key)] : null;
}

function rankingColumns(board, colours) {
  const tick = (row) => element(
    "label", {},
    element("input", { type: "checkbox", checked: colours.has(row.key), "data-group": row.key, "aria-label": words("draw", { name: row.label }) }),
    element("span", { class: "swatch", style: `background: ${colours.get(row.key) ?? "none"}` }),
    `${row.rank ?? "–"}`,
  );
  // A narrow screen gets the interval and the seeds below the score.
  const score = ({ cells: [value, interval, seeds], low }) => element(
    "span", {}, element("b", {}, value), element("small", { class: "narrow" }, low === null ? seeds : `${interval}\n${seeds}`),
  );
  const columns = [
    [tick], [(row) => row.label, "words"], [score], [(row) => row.cells[1], "wide"], [(row) => row.cells[2], "wide"],
    ...(board.rows.some((row) => row.rank) ? [[(row) => chanceOf(board, row)?.[1] ?? "–", "wide"]] : []),
  ];
  return columns.map((column, i) => [board.heads[i], ...column]);
}

function drawOdds() {
  const found = boards()
    .map((board) => ({ ...board, rows: board.rows.filter((row) => board.odds?.keys.includes(row.key)) }))
    .filter(({ rows }) => rows.length > 1);
  $("#odds").hidden = !found.length;
  return chartsIn($("#odds .charts"), found.map(({ heading }) => heading)).map((node, i) => {
    const { heading, odds, rows } = found[i], places = rows.map((row) => odds.keys.indexOf(row.key)), at = [...rows.keys()];
    const [z, texts] = [0, 1].map((part) => places.map((a) => places.map((b) => odds.cells[a][b]?.[part] ?? [null, ""][part])));
    const colorscale = [[0, "#e8975a"], [0.5, "#f6f6f6"], [1, "#5aa6d6"]];
    // Ranks may tie and names may be long, so letters stand for the methods.
    const letters = at.map((i) => String.fromCharCode(65 + i)), scope = `${state.by} ${state.statistic}`;
    const lines = rows.flatMap((a, i) => rows.flatMap((b, j) => (i === j ? [] : view.page.csv + a.csv + b.csv + numbersLine([z[i][j]]))));
    node.style.height = `${110 + 30 * rows.length}px`;
    return plot(node, [heatMap(z, at, at, texts.map((row) => row.map((text) => text.replace("%", ""))), { colorscale, zmin: 0, zmax: 1 })], {
      id: `odds in ${heading}`, title: heading,
      x: namedAxis(letters, { scope }), y: namedAxis(letters, { autorange: "reversed", scope }),
      key: rows.map((row, i) => ({ text: `${letters[i]}: ${row.label}` })),
      files: { subject: `improvement ${scope}`, caption: odds.caption, csv: () => odds.head + lines.join("") },
    });
  });
}
