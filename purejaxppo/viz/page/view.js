// The content, as the state selects from it.

const view = {
  content: null,
  page: null, // the chosen environment's part of it
  decoded: new WeakMap(), // by page: its arrays
};

// One of the sentences in content.py, with its slots filled. A list is of names.
function words(key, slots = {}) {
  const text = (value) => {
    if (!Array.isArray(value)) return value;
    const names = [...new Set(value)].map((name) => `“${name}”`);
    return (names.length > 3 ? [...names.slice(0, 3), view.content.words.others] : names).join(", ");
  };
  return view.content.words[key].replace(/\{(\w+)\}/g, (_, slot) => text(slots[slot]));
}

function envName() {
  const { env, environments, folder } = view.content;
  // A dashboard's environment may come back, but a report's never will.
  const isKnown = folder || environments.some(({ name }) => name === state.env);
  return (isKnown && state.env) || env;
}

function array(place) {
  if (!view.decoded.has(view.page)) view.decoded.set(view.page, []);
  const decode = (text) => new Float32Array(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
  return view.decoded.get(view.page)[place] ??= Array.from(decode(view.page.arrays[place]));
}

// The first pools nothing, and stands in where no runs differ as was asked.
function grouping(name = state.by) {
  return view.page.groupings.find((each) => each.name === name && !each.objection) ?? view.page.groupings[0];
}

function isTicked({ runs }) {
  return !runs.some((name) => state.hidden.includes(name));
}

function tickedRuns() {
  return view.page.runs.filter((run) => !state.hidden.includes(run.name));
}

// A grouping's leaderboards, each with the rows of the ticked runs, best first.
function boards(name) {
  return (grouping(name)[state.statistic] ?? grouping(name).mean).flatMap((board) => {
    const rows = board.rows.map((row, line) => ({ ...view.page.groups[row.group], legend: row.label, line, ...row })).filter(isTicked);
    const ranks = rows.map((row) => row.rank).filter(Boolean);
    const rankOf = ({ rank }) => (rank && ranks.length > 1 ? ranks.indexOf(rank) + 1 : null);
    return rows.length ? [{ ...board, rows: rows.map((row) => ({ ...row, rank: rankOf(row) })) }] : [];
  });
}

// Of the verdicts that Python has written, the one for the ticked runs.
function chosenVerdict(verdicts) {
  const holds = ({ hidden, shown }) => isTicked({ runs: shown }) && hidden.every((name) => state.hidden.includes(name));
  return verdicts.find(holds)?.sentence ?? words("noVerdict");
}

// Each once, though outside scores may stand in several leaderboards.
function allGroups() {
  return [...new Map(boards().flatMap((board) => board.rows).map((row) => [row.key, row])).values()];
}

// Until the viewer ticks rows, the best are drawn, and stay while better ones join them.
function drawnKeys() {
  const scope = scoped(grouping().name), { colours, mostDrawn } = view.content;
  if (state.drawn[scope]) return state.drawn[scope];
  const groups = allGroups(), known = new Set(view.page.groupings.flatMap((each) => each.mean ?? []).flatMap(({ rows }) => rows.map((row) => row.key)));
  const keys = new Set((state.best[scope] ?? []).filter((key) => known.has(key)));
  for (const [best] of Map.groupBy(groups, (row) => row.runs[0]).values()) if (keys.size < colours.length) keys.add(best.key);
  for (const row of groups) if (keys.size < mostDrawn) keys.add(row.key);
  return (state.best[scope] = [...keys]);
}

// A group keeps its colour. Only when all are taken does one that isn't drawn give its colour up.
function drawnGroups() {
  const keys = drawnKeys(), owners = (state.colours[scoped(grouping().name)] ??= []);
  const groups = allGroups().filter((row) => keys.includes(row.key));
  for (const { key } of groups.filter((row) => !owners.includes(row.key))) {
    const unused = owners.length < view.content.colours.length ? -1 : owners.findIndex((owner) => !keys.includes(owner));
    owners[unused < 0 ? owners.length : unused] = key;
  }
  return groups.map((row) => ({ ...row, colour: colour(owners.indexOf(row.key)) }));
}

// Without keys, the best are drawn.
function drawOnly(keys) {
  const scope = scoped(grouping().name);
  delete state.best[scope];
  delete state.drawn[scope];
  return choose(keys ? { drawn: { ...state.drawn, [scope]: keys } } : {});
}

function colour(place) {
  return view.content.colours[place % view.content.colours.length];
}

function titleOf(metric) {
  return new Map(view.page.metrics).get(metric) ?? metric;
}

// Each policy that has the metric, with its place among the series. A total comes first.
function policiesOf(metric) {
  const found = view.page.series.flatMap(([name, policy, csv], place) => (name === metric ? [{ policy, place, csv }] : []));
  return found.map((each) => ({ ...each, name: each.policy || (found.length > 1 ? view.content.total : "") }));
}

// A centred moving mean, which narrows at the ends so that it shifts nothing.
function smoothed(values) {
  const reach = Math.ceil((state.smoothing * values.length) / 100);
  if (!reach) return values;
  const first = values.findIndex(Number.isFinite), last = values.findLastIndex(Number.isFinite);
  return values.map((value, i) => {
    const own = Math.min(reach, i - first, last - i);
    return own > 0 ? values.slice(i - own, i + own + 1).reduce((a, b) => a + b) / (2 * own + 1) : value;
  });
}

function extent(values) {
  const widen = ([low, high], value) => [Math.min(low, value), Math.max(high, value)];
  return values.filter(Number.isFinite).reduce(widen, [Infinity, -Infinity]);
}
