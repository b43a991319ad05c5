// Each leaderboard's methods in the order of their scores, and which beats which.
//
// A leaderboard, or board, has a row for each method whose scores compare. The viewer ticks the
// runs to show.

const ODDS_COLOURS = [
  [0, "#e8975a"],
  [0.5, "#f6f6f6"],
  [1, "#5aa6d6"],
];

function drawRanking(groups) {
  const shownBoards = boards();
  const isRankedApart = shownBoards.length > 1 && !grouping().name;
  say($("#ranked-apart"), isRankedApart ? words("rankedApart") : "");
  const askedGrouping = view.page.groupings.find(({ name }) => name === state.by);
  say($("#ranking-note"), askedGrouping?.objection);

  const colours = new Map(groups.map((group) => [group.key, group.colour]));
  fill($("#ranking"), ...shownBoards.map((board) => rankingFigure(board, colours)));
  // `fill` may have kept the old figures, so the tables are looked up in the document.
  for (const [i, board] of shownBoards.entries()) {
    const lines = board.rows.map((row) => row.line);
    offerFiles($("#ranking").children[i].querySelector("table"), {
      subject: `ranking ${state.by} ${state.statistic}`,
      caption: board.caption,
      csv: () => rankingFile(board),
      latex: () => fileOf(board.latex, (line) => lines.includes(line)),
    });
  }
}

function rankingFigure(board, colours) {
  const table = element("table");
  fillTable(table, rankingColumns(board, colours), board.rows, (row) => row.key);
  const verdict = board.rows.length > 1 ? chosenVerdict(board.verdicts) : "";
  // The figure's key doesn't depend on the order of its rows, which changes as they train.
  const [firstKey] = board.rows.map((row) => row.key).sort();
  return element(
    "figure",
    { "data-key": firstKey + board.steps },
    element("h3", {}, board.heading),
    element("p", { class: "verdict", hidden: !verdict }, verdict),
    element("div", { class: "scroll" }, table),
    element("p", { class: "note" }, board.caption),
    notesList(board.notes),
    element("div", { class: "save" }, ...saveButtons("ranking", ["CSV", "SVG", "LaTeX"])),
  );
}

// The CSV file of a leaderboard's ticked rows. This fills in each row's rank and its chance to beat
// the first, which depend on the ticks.
function rankingFile(board) {
  const { rank, beats } = view.content.files;
  const filled = [...board.csv.rows];
  for (const row of board.rows) {
    const [chance] = chanceToBeatFirst(board, row) ?? [""];
    filled[row.line] = filled[row.line].replace(rank, row.rank ?? "").replace(beats, chance);
  }
  const lines = board.rows.map((row) => row.line);
  return fileOf({ ...board.csv, rows: filled }, (line) => lines.includes(line));
}

// The chance that a seed of this row beats one of the first row, as [number, text], if it is known.
function chanceToBeatFirst(board, row) {
  if (!row.rank) return null;
  const first = board.rows.find(({ rank }) => rank);
  return row.beats[board.firsts.indexOf(first.key)];
}

// The columns of a leaderboard's table. Those of the class "wide" are hidden on a narrow screen.
function rankingColumns(board, colours) {
  const [rank, method, score, interval, seeds, chance] = board.heads;
  const columns = [
    { head: rank, cell: (row) => rankCell(row, colours) },
    { head: method, cell: (row) => row.label, className: "words" },
    { head: score, cell: scoreCell },
    { head: interval, cell: (row) => row.cells[1], className: "wide" },
    { head: seeds, cell: (row) => row.cells[2], className: "wide" },
  ];
  if (board.rows.some((row) => row.rank)) {
    const cell = (row) => chanceToBeatFirst(board, row)?.[1] ?? "–";
    columns.push({ head: chance, cell, className: "wide" });
  }
  return columns;
}

// A row's first cell: a box to tick for drawing its curve, that curve's colour, and the rank.
function rankCell(row, colours) {
  const box = element("input", {
    type: "checkbox",
    checked: colours.has(row.key),
    "data-group": row.key,
    "aria-label": words("draw", { name: row.label }),
  });
  const swatch = element("span", {
    class: "swatch",
    style: `background: ${colours.get(row.key) ?? "none"}`,
  });
  return element("label", {}, box, swatch, `${row.rank ?? "–"}`);
}

// A row's score. A narrow screen shows the interval and the seeds below it.
function scoreCell(row) {
  const [score, interval, seeds] = row.cells;
  const details = row.low === null ? seeds : `${interval}\n${seeds}`;
  return element(
    "span",
    {},
    element("b", {}, score),
    element("small", { class: "narrow" }, details),
  );
}

// The probability of improvement, as a heat map for each leaderboard.
function drawOdds() {
  const charts = [];
  for (const board of boards()) {
    if (!board.odds) continue;
    const rows = board.rows.filter((row) => board.odds.keys.includes(row.key));
    if (rows.length > 1) charts.push({ heading: board.heading, odds: board.odds, rows });
  }
  $("#odds").hidden = !charts.length;
  const headings = charts.map(({ heading }) => heading);
  const nodes = chartsIn($("#odds .charts"), headings);
  return charts.map((chart, i) => plotOdds(nodes[i], chart));
}

// Draw a heat map of the chance that a seed of the row's method beats one of the column's.
function plotOdds(node, { heading, odds, rows }) {
  const chances = [];
  const percentages = [];
  let csv = odds.head;
  for (const row of rows) {
    const cells = odds.cells[odds.keys.indexOf(row.key)];
    const rowChances = [];
    const rowPercentages = [];
    for (const other of rows) {
      const [chance, text] = cells[odds.keys.indexOf(other.key)] ?? [null, ""];
      rowChances.push(chance);
      rowPercentages.push(text.replace("%", ""));
      if (other !== row) csv += view.page.csv + row.csv + other.csv + numbersLine([chance]);
    }
    chances.push(rowChances);
    percentages.push(rowPercentages);
  }

  // Ranks may tie and names may be long, so letters stand for the methods.
  const positions = [...rows.keys()];
  const letters = positions.map((i) => String.fromCharCode("A".charCodeAt(0) + i));
  const scope = `${state.by} ${state.statistic}`;
  const scale = { colorscale: ODDS_COLOURS, zmin: 0, zmax: 1 };
  node.style.height = `${110 + 30 * rows.length}px`;
  return plot(node, [heatMapTrace(chances, positions, positions, percentages, scale)], {
    id: `odds in ${heading}`,
    title: heading,
    x: namedAxis(letters, { scope }),
    y: namedAxis(letters, { autorange: "reversed", scope }),
    legend: rows.map((row, i) => ({ text: `${letters[i]}: ${row.label}` })),
    files: { subject: `improvement ${scope}`, caption: odds.caption, csv: () => csv },
  });
}
