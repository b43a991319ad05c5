// The score against the settings, in each study that varies them: one at a time, and any two.

const MOST_TICKED = 6;

// Whether a few values would run together on a scale, as they do beside one that is far off.
function isCrowded(numbers) {
  const scale = numberAxis(numbers).type === "log" ? Math.log : Number;
  const at = [...new Set(numbers)].map(scale).sort((a, b) => a - b);
  return at.length <= MOST_TICKED && at.some((value, i) => value - at[i - 1] < (at.at(-1) - at[0]) / 8);
}

function drawSensitivity() {
  const found = view.page.settings.flatMap(([name, numbers]) => studies(name).flatMap((study) => {
    const levels = study.rows.filter((row) => !row.isOutside);
    return levels.length > 1 && levels.some((row) => row.score !== null) ? [{ name, numbers, study, levels }] : [];
  }));
  $("#sensitivity").hidden = !found.length;
  const choices = studies(EVERYTHING).flatMap((study) => study.rows);
  say(
    $("#sensitivity > .note"),
    `Each grey dot is one choice of all settings. Blue is the score over the other settings, with its ${view.page.interval} over seeds.`,
    choices.some((row) => row.diverged) && "A red cross on the axis marks a choice with diverged members, which count in no score.",
  );
  const nodes = chartsIn($("#sensitivity .grid"), found.map(({ name, study }) => `${name} in ${study.name}`));
  return nodes.map((node, i) => plotSensitivity(node, found[i], choices));
}

function plotSensitivity(node, { name, numbers, study, levels }, allChoices) {
  const members = levels.flatMap((row) => row.members), isNumeric = members.every((m) => numbers[m] !== null);
  const middle = (row) => (isNumeric ? row.members.map((m) => numbers[m]).sort((a, b) => a - b)[row.members.length >> 1] : row.members[0]);
  levels.sort((a, b) => middle(a) - middle(b));
  const placeOf = new Map(levels.flatMap((row, place) => row.members.map((m) => [m, place])));
  const choices = allChoices.filter((row) => placeOf.has(row.members[0]));
  const values = [...new Set(members.map((m) => numbers[m]))], isScaled = isNumeric && !isCrowded(values);
  const text = (row) => levels[placeOf.get(row.members[0])].label.replace(`${name} = `, "");
  const dots = (rows, more) => ({
    type: "scatter", mode: "markers", x: rows.map((row) => (isScaled ? middle(row) : placeOf.get(row.members[0]))), y: rows.map((row) => row.score),
    text: rows.map((row) => asText(row.label)), hovertemplate: "%{y:.4~g}<extra>%{text}</extra>", ...more,
  });
  const scored = levels.filter((row) => row.score !== null), diverged = choices.filter((row) => row.diverged);
  const error_y = errorBars(...["score", "low", "high"].map((part) => scored.map((row) => row[part])));
  const x = isScaled ? numberAxis(values) : namedAxis(levels.map(text), { range: [-0.5, levels.length - 0.5] });
  if (isScaled && values.length <= MOST_TICKED) x.tickvals = values;
  const cells = (kind) => (row) => [kind, row.label, isNumeric ? middle(row) : text(row), row.score, row.low, row.high, row.seeds, row.diverged];
  const heads = ["kind", "group", name, ...["", "_low", "_high"].map((end) => state.statistic + end), "seeds", "diverged"];
  const notes = [view.page.runs.length > 1 || studies(name).length > 1 ? `In ${study.name}.` : "", ...study.notes.slice(1)];
  say(noteOf(node), notes);
  return plot(node, [
    dots(choices.filter((row) => !row.diverged), { marker: { color: GREY, size: 6, opacity: 0.55 } }),
    dots(diverged, {
      y: diverged.map(() => 0), yaxis: "y2", marker: { color: RED, size: 8, symbol: "x" }, hovertemplate: "diverged<extra>%{text}</extra>",
    }),
    dots(scored, { mode: isNumeric ? "lines+markers" : "markers", marker: { color: colour(0), size: 8 }, error_y }),
  ], {
    id: `sensitivity to ${name} in ${study.name}`, x: { ...x, title: name }, y: { title: study.title === "score" ? "Score" : study.title },
    yaxis2: { overlaying: "y", range: [-0.03, 1], fixedrange: true, visible: false },
    files: {
      subject: `sensitivity to ${name} ${state.statistic}`,
      caption: [`${statisticTitle()} score against ${name} in ${envName()}.`, $("#sensitivity > .note").textContent, study.notes[0], ...notes].join(" "),
      csv: () => [heads, ...scored.map(cells("over the other settings")), ...choices.map(cells("one choice"))],
    },
  });
}

function drawHeatMaps() {
  const maps = view.page.heatMaps.filter((map) => isTicked(map) && map.cells.some(([, , score]) => score !== null));
  $("#heat").hidden = !maps.length;
  if (!maps.length) return [];
  const options = (some, but) => [...new Set(some.flatMap((map) => map.names))].filter((name) => name !== but).map((name) => [name]);
  const across = fillSelect("heatX", options(maps)), partners = maps.filter((map) => map.names.includes(across));
  const up = fillSelect("heatY", options(partners, across)), shown = partners.filter((map) => map.names.includes(up));
  return chartsIn($("#heat .charts"), shown.map((map) => map.study)).map((node, i) => {
    const { names, study, sign, notes } = shown[i];
    const cells = shown[i].cells.map(([a, b, ...rest]) => (names[0] === across ? [a, b, ...rest] : [b, a, ...rest]));
    const [xs, ys] = [0, 1].map((axis) => [...new Set(cells.map((cell) => cell[axis]))].sort((a, b) => parseFloat(a) - parseFloat(b) || 0));
    const each = (value) => ys.map((y) => xs.map((x) => value(cells.find((cell) => cell[0] === x && cell[1] === y)?.slice(2) ?? [null])));
    const text = ([score, , diverged]) => (score === null ? "" : formatted(score)) + (diverged ? "<br>diverged" : "");
    const scale = { colorscale: [[0, "#f6f6f6"], [1, "#5aa6d6"]], reversescale: sign < 0 };
    const value = (cell) => (typeof cell === "string" && Number.isFinite(Number(cell)) ? Number(cell) : cell);
    say(noteOf(node), view.page.runs.length > 1 && `In ${study}.`, notes.slice(1));
    node.style.height = `${Math.max(240, 100 + 30 * ys.length)}px`;
    return plot(node, [heatMap(each(([score]) => score), [...xs.keys()], [...ys.keys()], each(text), scale)], {
      id: `heat in ${study}`, x: namedAxis(xs, { title: across }), y: namedAxis(ys, { title: up }),
      files: {
        subject: `score by ${across} and ${up}`,
        caption: `The mean score against ${across} and ${up} in ${envName()}, ${study}. ${notes.join(" ")}`,
        csv: () => [[across, up, "mean", "seeds", "diverged"], ...cells.map((cell) => cell.map(value))],
      },
    });
  });
}
