// The content, as the state selects from it.

const view = {
  content: null,
  page: null, // the chosen environment's part of it
  decoded: new WeakMap(), // by page: its arrays
  best: new Map(), // until rows are ticked: the keys of the best groups, in the order of their colours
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

// The groups of a grouping, best first by the chosen statistic.
function ranked(name) {
  return ranking(name).rows.map((row) => ({ ...view.page.groups[row.group], ...row }));
}

// The keys of the groups to draw. A key's place is its colour, so one that goes leaves a gap.
function drawnKeys() {
  const scope = scoped(grouping().name);
  if (state.drawn[scope]) return state.drawn[scope];
  const best = ranking().rows.slice(0, view.content.colours.length).map((row) => row.key);
  const staying = (view.best.get(scope) ?? []).map((key) => (best.includes(key) ? key : null));
  view.best.set(scope, best.reduce(withKey, staying));
  return view.best.get(scope);
}

function withKey(keys, key) {
  if (keys.includes(key)) return keys;
  return keys.includes(null) ? keys.with(keys.indexOf(null), key) : [...keys, key];
}

function drawnGroups() {
  const keys = drawnKeys();
  return ranked().filter((row) => keys.includes(row.key)).map((row) => ({ ...row, colour: colour(keys.indexOf(row.key)) }));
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
  return new Map([...view.content.returns, ...view.content.diagnostics]).get(metric) ?? metric;
}

function statisticTitle() {
  return $(`[name=statistic] [value=${state.statistic}]`).text;
}

// Such as "Mean", or where the return isn't what ranks, "Mean eval_info/cost".
function scoreTitle() {
  const { title } = view.page.scoring;
  return title === "score" ? statisticTitle() : `${statisticTitle()} ${title}`;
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

// Such as "a, b and 3 more".
function listed(names, most = 3) {
  const distinct = [...new Set(names)], more = distinct.length - most;
  return new Intl.ListFormat("en-GB").format(more > 0 ? [...distinct.slice(0, most), `${more} more`] : distinct);
}
