// Each study's groups in the order of their scores, and which beats which.

function groupedAs() {
  return `${grouping().name === EVERYTHING ? "" : `by ${grouping().name} `}${state.statistic}`;
}

// As `verdict` in ranking.py, but of the runs that are ticked.
function verdict({ rows, isFair }) {
  const [first, ...others] = rows.filter((row) => row.rank), best = rows.filter((row) => row.rank === 1);
  if (!isFair || rows.length < 2) return "";
  if (!first) return "No verdict: that takes two groups with at least two seeds each.";
  if (best.length > 1) return `${quoted(best.map((row) => row.label), 4)} tie for first place.`;
  const close = others.filter((row) => row.low <= first.high && first.low <= row.high).length;
  if (!close) return `First is “${first.label}”.`;
  return `No clear winner: “${first.label}” leads, but its interval overlaps that of ${close} other group${close > 1 ? "s" : ""}.`;
}

function beats(study, row, other) {
  return row.rank && other.rank ? row.beats[study.rivals.indexOf(other.key)] ?? null : null;
}

function drawRanking(groups) {
  const found = studies(), colours = new Map(groups.map((group) => [group.key, group.colour]));
  const hidden = view.page.studies[ranking().studies].flatMap((study) => study.rows)
    .filter(({ group }) => !isTicked(view.page.groups[group]) && view.page.groups[group].runs.some((name) => !state.hidden.includes(name)));
  const isAlone = view.page.studies[ranking().studies].length === 1;
  say(
    $("#ranking-note"), grouping().notes,
    hidden.length > 0 && `Hidden, for pooling a run that isn't ticked: ${quoted(hidden.map((row) => row.label))}.`,
  );
  fill($("#ranking"), ...found.map((study) => {
    const table = element("table"), said = verdict(study);
    fillTable(table, rankingColumns(study, colours), study.rows, (row) => row.key);
    return element(
      "div", { class: "study", "data-key": study.rows.map((row) => row.key).sort()[0] },
      element("h3", { hidden: isAlone }, `${envName()} ${study.name}`),
      element("p", { class: "verdict", hidden: !said }, said),
      element("p", { class: "note" }, study.notes.join(" ")),
      element("div", { class: "scroll" }, table),
    );
  }));
  $("#ranking").parentNode.hidden = !found.length;
  const rows = found.flatMap((study) => study.rows.map((row) => ({ ...row, study })));
  offerFiles($("#ranking"), {
    subject: `ranking ${groupedAs()}`, caption: ranking().caption,
    csv: () => [ranking().columns, ...rows.map(rankingRecord)], latex: () => rankingLatex(rows),
  });
}

function rankingColumns(study, colours) {
  const { rows, title } = study, isTied = (row) => rows.some((each) => each !== row && each.rank === row.rank);
  const tick = (row) => element(
    "label", {},
    element("input", { type: "checkbox", checked: colours.has(row.key), "data-group": row.key, "aria-label": `Draw ${row.label}` }),
    element("span", { class: "swatch", style: `background: ${colours.get(row.key) ?? "none"}` }),
    row.rank ? `${row.rank}${isTied(row) ? " (tie)" : ""}` : "–",
  );
  const interval = (row) => (row.low === null ? "–" : `${formatted(row.low)} to ${formatted(row.high)}`);
  const seeds = (row) => (row.isPbt ? `${row.seeds} (PBT of ${row.members.length})` : `${row.seeds}`);
  // A narrow screen gets the rest below the score.
  const rest = (row) => [row.low !== null && interval(row), `seeds: ${seeds(row)}`, row.diverged && `${row.diverged} diverged`];
  const score = (row) => element("span", {}, element("b", {}, formatted(row.score)), element("small", { class: "narrow" }, rest(row).filter(Boolean).join("\n")));
  return [
    ["Rank", tick],
    ["Group", (row) => row.label, "words"],
    [title === "score" ? statisticTitle() : `${statisticTitle()} ${title}`, score],
    ["95% interval", interval, "wide"],
    ["Seeds", seeds, "wide"],
    rows[0].rank && ["Beats the first", (row) => percent(beats(study, row, rows[0])) || "–", "wide"],
    rows.some((row) => row.diverged) && ["Diverged", (row) => row.diverged || "", "wide bad"],
  ].filter(Boolean);
}

function rankingRecord(row) {
  const { columns } = ranking(), first = row.study.rows[0];
  return row.record.with(columns.indexOf("rank"), row.rank).with(-1, beats(row.study, row, first));
}

// As `as_latex` in latex.py.
function rankingLatex(rows) {
  const { heads, foot, rows: most } = ranking().latex, lines = [];
  rows.forEach(({ study, rank, latex: [name, score, ...rest] }, i) => {
    if (i % most === 0) lines.push((i ? foot : "") + heads[Number(i > 0)]);
    if (i % most === 0 || study.heading !== rows[i - 1].study.heading) lines.push(study.heading);
    lines.push(`${[rank ?? "--", name, rank === 1 ? `\\textbf{${score}}` : score, ...rest].join(" & ")} \\\\`);
  });
  return [...lines, foot].join("\n");
}

function drawOdds() {
  const found = studies()
    .map((study) => ({ study, rows: study.rows.filter((row) => row.rank && study.rivals.includes(row.key)).slice(0, 10) }))
    .filter(({ rows }) => rows.length > 1);
  $("#odds").hidden = !found.length;
  return chartsIn($("#odds .charts"), found.map(({ study }) => study.name)).map((node, i) => {
    const { study, rows } = found[i], z = rows.map((a) => rows.map((b) => beats(study, a, b))), at = [...rows.keys()];
    const colorscale = [[0, "#e8975a"], [0.5, "#f6f6f6"], [1, "#5aa6d6"]];
    const trace = heatMap(z, at, at, z.map((row) => row.map((share) => percent(share).slice(0, -1))), { colorscale, zmin: 0, zmax: 1 });
    // Ranks may tie and names may be long, so letters stand for the groups.
    const letters = at.map((i) => String.fromCharCode(65 + i)), scope = groupedAs();
    const pairs = () => rows.flatMap((a, i) => rows.flatMap((b, j) => (z[i][j] === null ? [] : [[envName(), a.legend, b.legend, z[i][j]]])));
    node.style.height = `${90 + 30 * rows.length}px`;
    return plot(node, [trace], {
      id: `odds in ${study.name}`, title: studies().length > 1 && study.name,
      x: namedAxis(letters, { scope }), y: namedAxis(letters, { autorange: "reversed", scope }),
      key: rows.map((row, i) => ({ text: `${letters[i]}: ${row.label}${row.diverged ? `, ${row.diverged} diverged` : ""}` })),
      files: {
        subject: `which beats which ${scope}`,
        caption: `The probability, in percent, that a seed of the row beats a seed of the column, in ${envName()}. ${study.notes.join(" ")}`,
        csv: () => [["environment", "group", "other", "probability"], ...pairs()],
      },
    });
  });
}
