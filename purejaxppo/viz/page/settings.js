// The score against the settings, in each leaderboard that varies them: one at a time, and any two.
//
// A "level" is a row of a ranking that pools all members with one value of a setting. A "choice" is
// a row that pools only the seeds of one choice of all settings.

const MOST_TICKS = 6; // up to so many values of a setting each get a tick on the axis
const SCORE_COLOURS = [
  [0, "#f6f6f6"],
  [1, "#5aa6d6"],
];

// Whether a few values would run together on a scale, as they do beside one that is far off.
function isCrowded(values) {
  if (values.length > MOST_TICKS) return false;
  const isLogarithmic = numberAxis(values).type === "log";
  const positions = ascending(isLogarithmic ? values.map(Math.log) : values);
  const leastGap = (positions.at(-1) - positions[0]) / 8;
  for (let i = 1; i < positions.length; i++) {
    if (positions[i] - positions[i - 1] < leastGap) return true;
  }
  return false;
}

// Draw a chart of the score against each setting, for each leaderboard that varies it.
function drawSensitivity() {
  const charts = [];
  for (const [name, numbers] of view.page.settings) {
    for (const board of boards(name)) {
      const levels = board.rows.filter((row) => !row.isOutside);
      const values = unique(levels.map((row) => row.value));
      if (levels.length > 1 && values.length === levels.length) {
        charts.push({ name, numbers, board, levels });
      }
    }
  }
  $("#sensitivity").hidden = !charts.length;

  const choices = boards("").flatMap((board) => board.rows);
  const sentences = [words("sensitivity", { interval: view.page.interval })];
  if (choices.some((row) => row.diverged)) sentences.push(words("crosses"));
  say($("#sensitivity > .note"), sentences);

  const keys = charts.map(({ name, board }) => `${name} in ${board.heading}`);
  const nodes = chartsIn($("#sensitivity .grid"), keys);
  return charts.map((chart, i) => plotSensitivity(nodes[i], chart, choices));
}

// Draw the score against the setting `name`. `numbers` has each member's value of it, or null where
// that is no number.
function plotSensitivity(node, { name, numbers, board, levels }, allChoices) {
  const members = levels.flatMap((row) => row.members);
  const values = unique(members.map((member) => numbers[member]));
  const isNumeric = !values.includes(null);
  // A level may pool a range of numbers, and then stands at the middle one.
  const numberOf = (row) => {
    const sorted = ascending(row.members.map((member) => numbers[member]));
    return sorted[Math.floor(sorted.length / 2)];
  };
  if (isNumeric) levels.sort((a, b) => numberOf(a) - numberOf(b));
  else levels.sort((a, b) => a.members[0] - b.members[0]);

  const levelOfMember = new Map();
  for (const [index, level] of levels.entries()) {
    for (const member of level.members) levelOfMember.set(member, index);
  }
  const choices = allChoices.filter((row) => levelOfMember.has(row.members[0]));

  // The levels stand on a scale of their numbers if possible, and otherwise at equal distances.
  let xAxis;
  let xOf;
  if (isNumeric && !isCrowded(values)) {
    xAxis = numberAxis(values);
    if (values.length <= MOST_TICKS) xAxis.tickvals = values;
    xOf = numberOf;
  } else {
    const labels = levels.map((row) => row.value);
    xAxis = namedAxis(labels, { range: [-0.5, levels.length - 0.5] });
    xOf = (row) => levelOfMember.get(row.members[0]);
  }

  say(noteOf(node), `${board.heading}.`);
  const traces = [...choiceTraces(choices, xOf), levelsTrace(levels, xOf, isNumeric)];
  return plot(node, traces, {
    id: `sensitivity to ${name} in ${board.heading}`,
    x: { ...xAxis, title: name },
    y: { title: board.axis },
    yaxis2: { overlaying: "y", range: [-0.03, 1], fixedrange: true, visible: false },
    files: {
      subject: `sensitivity to ${name} ${state.statistic}`,
      caption: `${board.caption} ${$("#sensitivity > .note").textContent}`,
      csv: () => rankingFile(board),
    },
  });
}

function dotsTrace(rows, xOf, more) {
  return {
    type: "scatter",
    mode: "markers",
    x: rows.map(xOf),
    y: rows.map((row) => row.score),
    text: rows.map((row) => asText(row.label)),
    hovertemplate: "%{y:.4~g}<extra>%{text}</extra>",
    ...more,
  };
}

// A grey dot for each choice's score. Choices that diverged have no score, so they are crosses at
// the foot of a second, hidden y axis.
function choiceTraces(choices, xOf) {
  const healthy = choices.filter((row) => !row.diverged);
  const diverged = choices.filter((row) => row.diverged);
  const dots = dotsTrace(healthy, xOf, { marker: { color: GREY, size: 6, opacity: 0.55 } });
  const crosses = dotsTrace(diverged, xOf, {
    y: diverged.map(() => 0),
    yaxis: "y2",
    marker: { color: RED, size: 8, symbol: "x" },
    hovertemplate: "diverged<extra>%{text}</extra>",
  });
  return [dots, crosses];
}

function levelsTrace(levels, xOf, isNumeric) {
  const scored = levels.filter((row) => row.score !== null);
  const scores = scored.map((row) => row.score);
  const lows = scored.map((row) => row.low);
  const highs = scored.map((row) => row.high);
  return dotsTrace(scored, xOf, {
    mode: isNumeric ? "lines+markers" : "markers",
    marker: { color: colour(0), size: 8 },
    error_y: errorBars(scores, lows, highs),
  });
}

function drawHeatMaps() {
  const maps = view.page.heatMaps.filter(isTicked);
  $("#heat").hidden = !maps.length;
  if (!maps.length) return [];
  const pairs = unique(maps.map((map) => map.name));
  const options = pairs.map((pair) => [pair]);
  const chosen = fillSelect("heat", options);
  const shown = maps.filter((map) => map.name === chosen);
  const captions = shown.map((map) => map.caption);
  const nodes = chartsIn($("#heat .charts"), captions);
  return shown.map((map, i) => plotHeatMap(nodes[i], map));
}

function plotHeatMap(node, map) {
  const [xName, yName] = map.names;
  const [xLabels, yLabels] = map.axes;
  say(noteOf(node), map.caption, map.notes);
  node.style.height = `${Math.max(240, 100 + 30 * yLabels.length)}px`;
  const scale = { colorscale: SCORE_COLOURS, reversescale: map.sign < 0 }; // darker is better
  const trace = heatMapTrace(
    map.scores,
    [...xLabels.keys()],
    [...yLabels.keys()],
    map.texts,
    scale,
  );
  return plot(node, [trace], {
    id: map.caption,
    x: namedAxis(xLabels, { title: xName }),
    y: namedAxis(yLabels, { title: yName }),
    files: { subject: `score by ${map.name}`, caption: map.caption, csv: () => map.csv },
  });
}
