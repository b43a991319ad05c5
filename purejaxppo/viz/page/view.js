// The content, as the state selects from it.

const view = {
  content: null,
  page: null, // the chosen environment's part of it
  decoded: new WeakMap(), // by page: its arrays
};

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

function grouping(name = state.by) {
  return view.page.groupings.find((each) => each.name === name) ?? view.page.groupings[0];
}

function ranking(name) {
  return grouping(name)[state.statistic];
}

function isTicked({ runs }) {
  return !runs.some((name) => state.hidden.includes(name));
}

function tickedRuns() {
  return view.page.runs.filter((run) => !state.hidden.includes(run.name));
}

// A grouping's studies, each with its groups from the ticked runs, best first.
function studies(name) {
  return view.page.studies[ranking(name).studies].flatMap((study) => {
    const rows = study.rows.map((row) => ({ ...view.page.groups[row.group], legend: row.label, ...row })).filter(isTicked);
    const ranks = rows.map((row) => row.rank).filter(Boolean);
    const rankOf = ({ rank }) => (rank && ranks.length > 1 ? ranks.indexOf(rank) + 1 : null);
    return rows.length ? [{ ...study, rows: rows.map((row) => ({ ...row, rank: rankOf(row) })) }] : [];
  });
}

// Each once, though outside scores may stand in several studies.
function allGroups() {
  return [...new Map(studies().flatMap((study) => study.rows).map((row) => [row.key, row])).values()];
}

// The keys of the groups to draw. A key's place is its colour, so one that goes leaves a gap.
function drawnKeys() {
  const scope = scoped(grouping().name), { colours, mostDrawn } = view.content;
  if (state.drawn[scope]) return state.drawn[scope];
  // A curve gives way only to a better one of its own run. Each run's best is drawn while colours last.
  const groups = allGroups(), byRun = [...Map.groupBy(groups, (row) => row.runs[0]).values()];
  const before = state.best[scope] ?? [], count = (own) => Math.max(own.filter((row) => before.includes(row.key)).length, 1);
  const [known, fresh] = [true, false].map((isKnown) => byRun.filter((own) => own.some((row) => before.includes(row.key)) === isKnown));
  const wanted = new Set([...known, ...fresh].flatMap((own) => own.slice(0, count(own))).slice(0, colours.length));
  for (const row of groups) if (wanted.size < mostDrawn) wanted.add(row);
  const keys = groups.filter((row) => wanted.has(row)).map((row) => row.key);
  state.best[scope] = keys.reduce(withKey, before.map((key) => (keys.includes(key) ? key : null)));
  return state.best[scope];
}

function withKey(keys, key) {
  if (keys.includes(key)) return keys;
  return keys.includes(null) ? keys.with(keys.indexOf(null), key) : [...keys, key];
}

function drawnGroups() {
  const keys = drawnKeys();
  return allGroups().filter((row) => keys.includes(row.key)).map((row) => ({ ...row, colour: colour(keys.indexOf(row.key)) }));
}

// Without keys, the best are drawn.
function drawOnly(keys) {
  const { [scoped(grouping().name)]: before, ...others } = state.drawn;
  return choose({ drawn: keys ? { ...others, [scoped(grouping().name)]: keys } : others });
}

function tickGroup(key, isDrawn) {
  return drawOnly(isDrawn ? withKey(drawnKeys(), key) : drawnKeys().map((each) => (each === key ? null : each)));
}

function colour(place) {
  return view.content.colours[place % view.content.colours.length];
}

function titleOf(metric) {
  return new Map(view.content.returns).get(metric) ?? new Map(view.page.charts).get(metric)?.title ?? metric;
}

function statisticTitle() {
  return $(`[name=statistic] [value=${state.statistic}]`).text;
}

// Each policy that has the metric, with its place among the series. A total comes first.
function policiesOf(metric) {
  const found = view.page.series.flatMap(([name, policy], place) => (name === metric ? [{ policy, place }] : []));
  return found.map((each) => ({ ...each, name: each.policy || (found.length > 1 ? view.content.total : "") }));
}

// In the order of their dashes, which is the same for every metric.
function allPolicies() {
  return [...new Set(["", ...view.page.series.map(([, policy]) => policy)])];
}

// A centred moving mean, which narrows at the ends so that it shifts nothing.
function smoothed(values) {
  const reach = Math.ceil((state.smoothing * values.length) / 100);
  if (!reach) return values;
  const first = values.findIndex(Number.isFinite), last = values.findLastIndex(Number.isFinite);
  return values.map((value, i) => {
    const own = Math.min(reach, i - first, last - i);
    return own > 0 ? mean(values.slice(i - own, i + own + 1)) : value;
  });
}

function mean(values) {
  const known = values.filter(Number.isFinite);
  return known.length ? known.reduce((a, b) => a + b) / known.length : null;
}

function extent(values) {
  const widen = ([low, high], value) => [Math.min(low, value), Math.max(high, value)];
  return values.filter(Number.isFinite).reduce(widen, [Infinity, -Infinity]);
}

function formatted(value) {
  if (value === null) return "–";
  const size = Math.abs(value), digits = size < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 };
  return (size >= 1e9 ? value.toPrecision(3) : value.toLocaleString("en", digits)).replace("-", "−");
}

function percent(share) {
  return share === null ? "" : `${Math.round(100 * share)}%`;
}

function quoted(names, most) {
  return listed(names.map((name) => `“${name}”`), most);
}

// Such as "a, b and 3 more".
function listed(names, most = 3) {
  const distinct = [...new Set(names)], more = distinct.length - most;
  return new Intl.ListFormat("en-GB").format(more > 0 ? [...distinct.slice(0, most), `${more} more`] : distinct);
}
