// The parts of the content that the state selects.
//
// The content is the data that Python sends, and the state is what the viewer has chosen. A page is
// one environment's part of the content. A group is the seeds of one method, and a grouping is one
// way to sort members into groups. A leaderboard ranks the groups whose scores compare, and its
// verdict says which won. Outside scores come from another library or a paper.

const view = {
  content: null, // all that Python has sent
  page: null, // the chosen environment's part of it
  decoded: new WeakMap(), // for each page, the arrays that have been decoded so far
};

// One of the sentences in content.py, with its slots filled. A slot may be a list of names.
function words(key, slots = {}) {
  return view.content.words[key].replace(/\{(\w+)\}/g, (_, slot) => {
    const value = slots[slot];
    return Array.isArray(value) ? listOfNames(value) : value;
  });
}

function listOfNames(names) {
  const quoted = unique(names).map((name) => `“${name}”`);
  if (quoted.length <= 3) return quoted.join(", ");
  return [...quoted.slice(0, 3), view.content.words.others].join(", ");
}

function isDashboard() {
  return Boolean(view.content.folder);
}

// The name of the environment whose tab is open.
function envName() {
  // An environment that a dashboard lacks may come back, but one that a report lacks never will.
  const isKnown = isDashboard() || view.content.environments.some(({ name }) => name === state.env);
  return isKnown && state.env ? state.env : view.content.env;
}

// The page's array with this index. Python has stored it as base64 of float32.
function array(index) {
  if (!view.decoded.has(view.page)) view.decoded.set(view.page, []);
  const decoded = view.decoded.get(view.page);
  if (!decoded[index]) {
    const bytes = Uint8Array.from(atob(view.page.arrays[index]), (byte) => byte.charCodeAt(0));
    decoded[index] = Array.from(new Float32Array(bytes.buffer));
  }
  return decoded[index];
}

// The grouping called `name`. If the runs can't be grouped that way, it is the first grouping,
// which keeps all settings apart.
function grouping(name = state.by) {
  const { groupings } = view.page;
  return groupings.find((other) => other.name === name && !other.objection) ?? groupings[0];
}

function isHidden(runName) {
  return state.hidden.includes(runName);
}

// Whether all the runs of a group, a method or a heat map are ticked.
function isTicked({ runs }) {
  return !runs.some(isHidden);
}

function tickedRuns() {
  return view.page.runs.filter((run) => !isHidden(run.name));
}

// A grouping's leaderboards, each with the rows of the ticked runs, best first.
function boards(name) {
  const chosen = grouping(name);
  const result = [];
  for (const board of chosen[state.statistic] ?? chosen.mean) {
    const rows = tickedRows(board);
    if (rows.length) result.push({ ...board, rows });
  }
  return result;
}

// A leaderboard's rows whose runs are ticked. Each gets its group's fields, its `line` in the saved
// files, and its rank among these rows.
function tickedRows(board) {
  const rows = [];
  for (const [line, row] of board.rows.entries()) {
    const group = view.page.groups[row.group];
    if (isTicked(group)) rows.push({ ...group, ...row, line, legend: row.legend ?? row.label });
  }
  const ranks = rows.map((row) => row.rank).filter(Boolean);
  for (const row of rows) {
    row.rank = row.rank && ranks.length > 1 ? ranks.indexOf(row.rank) + 1 : null;
  }
  return rows;
}

// Of the verdicts that Python has written, the one for the ticked runs.
function chosenVerdict(verdicts) {
  for (const { hidden, shown, sentence } of verdicts) {
    if (hidden.every(isHidden) && !shown.some(isHidden)) return sentence;
  }
  return words("noVerdict");
}

// Each ticked group once, though outside scores may stand in several leaderboards.
function allGroups() {
  const byKey = new Map();
  for (const board of boards()) {
    for (const row of board.rows) byKey.set(row.key, row);
  }
  return [...byKey.values()];
}

// The keys of the groups whose curves are drawn. Until the viewer ticks any, those are the best.
// A group that was drawn stays, even when better ones arrive.
function drawnKeys() {
  const scope = scoped(grouping().name);
  if (state.drawn[scope]) return state.drawn[scope];

  const existing = existingKeys();
  const drawnBefore = state.best[scope] ?? [];
  const keys = new Set(drawnBefore.filter((key) => existing.has(key)));
  const groups = allGroups();
  const byRun = Map.groupBy(groups, (group) => group.runs[0]);
  for (const [bestOfRun] of byRun.values()) {
    if (keys.size < view.content.colours.length) keys.add(bestOfRun.key);
  }
  for (const group of groups) {
    if (keys.size < view.content.mostDrawn) keys.add(group.key);
  }
  state.best[scope] = [...keys];
  return state.best[scope];
}

// The keys of the groups of every grouping, whether their runs are ticked or not.
function existingKeys() {
  const keys = new Set();
  for (const { mean } of view.page.groupings) {
    for (const board of mean ?? []) {
      for (const row of board.rows) keys.add(row.key);
    }
  }
  return keys;
}

// The drawn groups, each with its colour. A group keeps its colour even while it isn't drawn,
// unless all colours are taken and another group needs one.
function drawnGroups() {
  const keys = drawnKeys();
  const groups = allGroups().filter((group) => keys.includes(group.key));
  const scope = scoped(grouping().name);
  state.colours[scope] ??= [];
  const owners = state.colours[scope];
  for (const { key } of groups) {
    if (owners.includes(key)) continue;
    const notDrawn = owners.findIndex((owner) => !keys.includes(owner));
    if (owners.length >= view.content.colours.length && notDrawn >= 0) owners[notDrawn] = key;
    else owners.push(key);
  }
  return groups.map((group) => ({ ...group, colour: colour(owners.indexOf(group.key)) }));
}

// Draw just the groups with these keys. If `keys` is null, the best are drawn.
function drawOnly(keys) {
  const scope = scoped(grouping().name);
  delete state.best[scope];
  delete state.drawn[scope];
  if (keys) state.drawn[scope] = keys;
  return choose({});
}

function colour(index) {
  return view.content.colours[index % view.content.colours.length];
}

function titleOf(metric) {
  return new Map(view.page.metrics).get(metric) ?? metric;
}

// Each policy that has the metric, with its index among the page's series. The total, whose
// policy is "", comes first. It needs a name only beside other policies.
function policiesOf(metric) {
  const policies = [];
  for (const [index, [seriesMetric, policy, csv]] of view.page.series.entries()) {
    if (seriesMetric === metric) policies.push({ policy, index, csv, name: policy });
  }
  for (const item of policies) {
    if (!item.policy && policies.length > 1) item.name = view.content.total;
  }
  return policies;
}

// A centred moving mean. Its window narrows at the ends, so that it shifts nothing.
function smoothed(values) {
  const fullRadius = Math.ceil((state.smoothing * values.length) / 100);
  if (!fullRadius) return values;
  const first = values.findIndex(Number.isFinite);
  const last = values.findLastIndex(Number.isFinite);
  return values.map((value, i) => {
    const radius = Math.min(fullRadius, i - first, last - i);
    if (radius <= 0) return value;
    const neighbours = values.slice(i - radius, i + radius + 1);
    return neighbours.reduce((a, b) => a + b) / neighbours.length;
  });
}

// The lowest and the highest of the finite values. Without any, it is [Infinity, -Infinity].
function extent(values) {
  let low = Infinity;
  let high = -Infinity;
  for (const value of values.filter(Number.isFinite)) {
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return [low, high];
}

function unique(values) {
  return [...new Set(values)];
}

function ascending(numbers) {
  return numbers.toSorted((a, b) => a - b);
}

// One row of a table that is stored as a list of values for each column.
function rowAt(columns, index) {
  const row = {};
  for (const [name, values] of Object.entries(columns)) row[name] = values[index];
  return row;
}
