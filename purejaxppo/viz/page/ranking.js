// The groups in the order of their scores, and which beats which.

// What a setting is in some members, or how many values it has there.
function valueAmong(setting, rows) {
  const values = new Set(rows.map((row) => setting.text[row]));
  return values.size === 1 ? [...values][0] : `${values.size} values`;
}

function rankOf(row) {
  return row.rank === null ? "–" : `${row.rank}${row.isTied ? " (tie)" : ""}`;
}

function groupedAs() {
  return `${grouping().name === EVERYTHING ? "" : `by ${grouping().name} `}${state.statistic}`;
}

// The columns that say who a group is. A narrow screen gets them in one cell, ahead of the numbers.
function namingColumns() {
  const { settings, runs, members } = view.page;
  if (grouping().name !== EVERYTHING || !settings.length) return [(row) => row.label, [["Group", (row) => row.label, "wide"]]];
  const run = runs.length > 1 ? [["Run", (row) => members.run_name[row.members[0]], "wide"]] : [];
  const own = settings.map((setting) => [setting.name, (row) => valueAmong(setting, row.members), "wide"]);
  const together = (row) => [...run.map(([, cell]) => cell(row)), ...own.map(([name, cell]) => `${name} = ${cell(row)}`)].join("\n");
  return [together, [...run, ...own]];
}

function drawRanking(groups) {
  const rows = ranked(), colours = new Map(groups.map((group) => [group.key, group.colour]));
  const tick = (row) => element(
    "label", {},
    element("input", { type: "checkbox", checked: colours.has(row.key), "data-group": row.key, "aria-label": `Draw ${row.label}` }),
    element("span", { class: "swatch", style: `background: ${colours.get(row.key) ?? "none"}` }),
    rankOf(row),
  );
  const [together, apart] = namingColumns();
  fillTable($("#ranking"), [
    ["Rank", tick],
    ["Settings", together, "narrow"],
    [scoreTitle(), (row) => element("b", {}, formatted(row.score))],
    ["95% interval", (row) => (row.low === null ? "–" : `${formatted(row.low)} to ${formatted(row.high)}`)],
    ["Seeds", (row) => (row.isPbt ? `PBT of ${row.members.length}` : row.seeds)],
    rows.some((row) => row.beatsFirst !== null) && ["Beats the first", (row) => percent(row.beatsFirst) || "–"],
    rows.some((row) => row.diverged) && ["Diverged", (row) => row.diverged || "", "bad"],
    ...apart,
  ].filter(Boolean), rows, (row) => row.key);
  say($("#verdict"), ranking().verdict);
  say($("#ranking-note"), ranking().caption);
  offerFiles($("#ranking"), { ...ranking(), subject: `ranking ${groupedAs()}` });
}

function drawOdds() {
  const { beats } = ranking();
  const rows = ranked().map((row, place) => ({ ...row, place })).filter(({ place }) => beats[place]?.some((share) => share !== null));
  $("#odds").hidden = rows.length < 2;
  if ($("#odds").hidden) return;
  const z = rows.map((a) => rows.map((b) => beats[a.place][b.place])), at = [...rows.keys()];
  const colorscale = [[0, "#e8975a"], [0.5, "#f6f6f6"], [1, "#5aa6d6"]];
  const trace = heatMap(z, at, at, z.map((row) => row.map(percent)), { colorscale, zmin: 0, zmax: 1 });
  // Ranks may tie, so letters name the columns.
  const letters = at.map((i) => String.fromCharCode(65 + i)), scope = groupedAs();
  const names = rows.map((row, i) => `${letters[i]}: ${row.label}${row.diverged ? `, ${row.diverged} diverged` : ""}`);
  const pairs = () => rows.flatMap((a, i) => rows.flatMap((b, j) => (z[i][j] === null ? [] : [[envName(), a.label, b.label, z[i][j]]])));
  $("#odds .chart").style.height = `${Math.max(220, 90 + 38 * rows.length)}px`;
  return plot($("#odds .chart"), [trace], {
    id: "odds", x: namedAxis(letters, { scope }), y: namedAxis(names, { autorange: "reversed", scope }),
    files: {
      subject: `which beats which ${scope}`,
      caption: `The probability that a seed of the row beats a seed of the column, in ${envName()}. ${view.page.scoring.sentence}`,
      csv: () => [["environment", "group", "other", "probability"], ...pairs()],
    },
  });
}
