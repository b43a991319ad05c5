// The score against the settings: one at a time, and any two.

const MOST_TICKED = 6;

// Whether a few values would run together on a scale, as they do beside one that is far off.
function isCrowded(numbers) {
  const scale = numberAxis(numbers).type === "log" ? Math.log : Number;
  const at = [...new Set(numbers)].map(scale).sort((a, b) => a - b);
  return at.length <= MOST_TICKED && at.some((value, i) => value - at[i - 1] < (at.at(-1) - at[0]) / 8);
}

function drawSensitivity() {
  const choices = ranked(EVERYTHING), points = choices.filter((row) => row.score !== null);
  const settings = points.length < 2 ? [] : view.page.settings;
  $("#sensitivity").hidden = !settings.length;
  const { title } = view.page.scoring, diverged = choices.filter((row) => row.diverged);
  say(
    $("#sensitivity > .note"),
    "Each grey dot is one choice of all settings. Blue is the score over the other settings, with its 95% interval over seeds.",
    diverged.length > 0 && "A red cross on the axis marks a choice with diverged members, which count in no score.",
  );
  return chartsIn($("#sensitivity .grid"), settings.map(({ name }) => name)).map((node, i) => {
    const setting = settings[i], isScaled = Boolean(setting.numbers) && !isCrowded(setting.numbers);
    const places = isScaled ? setting.numbers : setting.level;
    const middle = (row, values = places) => row.members.map((m) => values[m]).sort((a, b) => a - b)[row.members.length >> 1];
    const levels = ranked(setting.name).filter((row) => row.score !== null);
    levels.sort((a, b) => middle(a) - middle(b));
    const dots = (rows, more) => ({
      type: "scatter", mode: "markers", x: rows.map((row) => middle(row)), y: rows.map((row) => row.score),
      text: rows.map((row) => asText(row.label)), hovertemplate: "%{y:.4~g}<extra>%{text}</extra>", ...more,
    });
    const error_y = errorBars(...["score", "low", "high"].map((part) => levels.map((row) => row[part])));
    const x = isScaled ? numberAxis(places) : namedAxis(setting.levels, { range: [-0.5, setting.levels.length - 0.5] });
    const distinct = [...new Set(places)];
    if (isScaled && distinct.length <= MOST_TICKED) x.tickvals = distinct;
    const cells = (kind) => (row) =>
      [kind, row.label, setting.numbers ? middle(row, setting.numbers) : setting.levels[middle(row)], row.score, row.low, row.high, row.seeds, row.diverged];
    const heads = ["kind", "group", setting.name, ...["", "_low", "_high"].map((end) => state.statistic + end), "seeds", "diverged"];
    return plot(node, [
      dots(points.filter((row) => !row.diverged), { marker: { color: GREY, size: 6, opacity: 0.55 } }),
      dots(diverged, {
        y: diverged.map(() => 0), yaxis: "y2", marker: { color: RED, size: 8, symbol: "x" }, hovertemplate: "diverged<extra>%{text}</extra>",
      }),
      dots(levels, { mode: setting.numbers ? "lines+markers" : "markers", marker: { color: colour(0), size: 8 }, error_y }),
    ], {
      id: `sensitivity to ${setting.name}`, x: { ...x, title: setting.name }, y: { title: title === "score" ? "Score" : title },
      yaxis2: { overlaying: "y", range: [-0.03, 1], fixedrange: true, visible: false },
      files: {
        subject: `sensitivity to ${setting.name} ${state.statistic}`,
        caption: `${statisticTitle()} score against ${setting.name} in ${envName()}. ${$("#sensitivity > .note").textContent} ${view.page.scoring.sentence}`,
        csv: () => [heads, ...levels.map(cells("over the other settings")), ...choices.map(cells("one choice"))],
      },
    });
  });
}

function drawHeatMap() {
  const { settings, members, scoring } = view.page;
  $("#heat").hidden = settings.length < 2 || members.score.every((score) => score === null);
  if ($("#heat").hidden) return;
  const [across, up] = ["heatX", "heatY"].map((axis, i) => {
    const chosen = fillSelect(axis, settings.map(({ name }) => [name]), settings[i].name);
    return settings.find(({ name }) => name === chosen);
  });
  const cells = up.levels.map(() => across.levels.map(() => []));
  members.score.forEach((_, row) => cells[up.level[row]][across.level[row]].push(row));
  const each = (value) => cells.map((rows, y) => rows.map((own, x) => value(own, x, y)));
  const score = (rows) => mean(rows.map((row) => (members.diverged[row] ? null : members.score[row])));
  const diverged = (rows) => rows.filter((row) => members.diverged[row]).length;
  const text = (rows) => (score(rows) === null ? "" : formatted(score(rows))) + (diverged(rows) ? "<br>diverged" : "");
  const scale = { colorscale: [[0, "#f6f6f6"], [1, "#5aa6d6"]], reversescale: scoring.sign < 0 };
  const value = ({ levels, numbers }, i) => (numbers && !Number.isNaN(Number(levels[i])) ? Number(levels[i]) : levels[i]);
  const rows = () => each((own, x, y) => [value(across, x), value(up, y), score(own), own.length, diverged(own)]).flat();
  return plot($("#heat .chart"), [heatMap(each(score), [...across.levels.keys()], [...up.levels.keys()], each(text), scale)], {
    id: "heat", x: namedAxis(across.levels.map((level) => (across.numbers ? level.split(/ (?=to )/) : level)), { title: across.name }), y: namedAxis(up.levels, { title: up.name }),
    files: {
      subject: `score by ${across.name} and ${up.name}`,
      caption: `The members' mean score against ${across.name} and ${up.name} in ${envName()}. ${scoring.sentence}`,
      csv: () => [[across.name, up.name, "mean", "members", "diverged"], ...rows().filter((row) => row[3])],
    },
  });
}
