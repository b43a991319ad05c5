// The score against the settings, in each leaderboard that varies them: one at a time, and any two.

const MOST_TICKED = 6;

// Whether a few values would run together on a scale, as they do beside one that is far off.
function isCrowded(numbers) {
  const scale = numberAxis(numbers).type === "log" ? Math.log : Number;
  const at = [...new Set(numbers)].map(scale).sort((a, b) => a - b);
  return at.length <= MOST_TICKED && at.some((value, i) => value - at[i - 1] < (at.at(-1) - at[0]) / 8);
}

function drawSensitivity() {
  const found = view.page.settings.flatMap(([name, numbers]) => boards(name).flatMap((board) => {
    const levels = board.rows.filter((row) => !row.isOutside), values = new Set(levels.map((row) => row.value));
    return levels.length > 1 && values.size === levels.length ? [{ name, numbers, board, levels }] : [];
  }));
  $("#sensitivity").hidden = !found.length;
  const choices = boards("").flatMap((board) => board.rows);
  say($("#sensitivity > .note"), words("sensitivity", view.page), choices.some((row) => row.diverged) && words("crosses"));
  const nodes = chartsIn($("#sensitivity .grid"), found.map(({ name, board }) => `${name} in ${board.heading}`));
  return nodes.map((node, i) => plotSensitivity(node, found[i], choices));
}

function plotSensitivity(node, { name, numbers, board, levels }, allChoices) {
  const members = levels.flatMap((row) => row.members), isNumeric = members.every((m) => numbers[m] !== null);
  const middle = (row) => (isNumeric ? row.members.map((m) => numbers[m]).sort((a, b) => a - b)[row.members.length >> 1] : row.members[0]);
  levels.sort((a, b) => middle(a) - middle(b));
  const placeOf = new Map(levels.flatMap((row, place) => row.members.map((m) => [m, place])));
  const choices = allChoices.filter((row) => placeOf.has(row.members[0]));
  const values = [...new Set(members.map((m) => numbers[m]))], isScaled = isNumeric && !isCrowded(values);
  const dots = (rows, more) => ({
    type: "scatter", mode: "markers", x: rows.map((row) => (isScaled ? middle(row) : placeOf.get(row.members[0]))), y: rows.map((row) => row.score),
    text: rows.map((row) => asText(row.label)), hovertemplate: "%{y:.4~g}<extra>%{text}</extra>", ...more,
  });
  const scored = levels.filter((row) => row.score !== null), diverged = choices.filter((row) => row.diverged);
  const error_y = errorBars(...["score", "low", "high"].map((part) => scored.map((row) => row[part])));
  const x = isScaled ? numberAxis(values) : namedAxis(levels.map((row) => row.value), { range: [-0.5, levels.length - 0.5] });
  if (isScaled && values.length <= MOST_TICKED) x.tickvals = values;
  say(noteOf(node), `${board.heading}.`);
  return plot(node, [
    dots(choices.filter((row) => !row.diverged), { marker: { color: GREY, size: 6, opacity: 0.55 } }),
    dots(diverged, {
      y: diverged.map(() => 0), yaxis: "y2", marker: { color: RED, size: 8, symbol: "x" }, hovertemplate: "diverged<extra>%{text}</extra>",
    }),
    dots(scored, { mode: isNumeric ? "lines+markers" : "markers", marker: { color: colour(0), size: 8 }, error_y }),
  ], {
    id: `sensitivity to ${name} in ${board.heading}`, x: { ...x, title: name }, y: { title: board.axis },
    yaxis2: { overlaying: "y", range: [-0.03, 1], fixedrange: true, visible: false },
    files: {
      subject: `sensitivity to ${name} ${state.statistic}`,
      caption: `${board.caption} ${$("#sensitivity > .note").textContent}`,
      csv: () => rankingFile(board),
    },
  });
}

function drawHeatMaps() {
  const maps = view.page.heatMaps.filter(isTicked);
  $("#heat").hidden = !maps.length;
  if (!maps.length) return [];
  const chosen = fillSelect("heat", [...new Set(maps.map(({ name }) => name))].map((name) => [name]));
  const shown = maps.filter(({ name }) => name === chosen);
  return chartsIn($("#heat .charts"), shown.map((map) => map.caption)).map((node, i) => {
    const { names, axes: [xs, ys], scores, texts, sign, caption, notes, csv } = shown[i];
    const scale = { colorscale: [[0, "#f6f6f6"], [1, "#5aa6d6"]], reversescale: sign < 0 };
    say(noteOf(node), caption, notes);
    node.style.height = `${Math.max(240, 100 + 30 * ys.length)}px`;
    return plot(node, [heatMap(scores, [...xs.keys()], [...ys.keys()], texts, scale)], {
      id: caption, x: namedAxis(xs, { title: names[0] }), y: namedAxis(ys, { title: names[1] }),
      files: { subject: `score by ${chosen}`, caption, csv: () => csv },
    });
  });
}
