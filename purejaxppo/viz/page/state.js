// All that the viewer has chosen. It lives in the address, so it survives a reload and can be sent.
//
// An environment's runs are sorted into groups, each the seeds of one method. A grouping is one way
// to sort them. The viewer ticks the runs and the groups to show.

const DEFAULTS = {
  env: "",
  across: false, // whether the tab "Across tasks" is open
  study: "",
  metric: "episode_return",
  by: "",
  statistic: "mean",
  x: "steps",
  policy: "",
  smoothing: 0,
  intervals: true,
  seeds: false,
  heat: "", // the pair of settings in the heat map
  replay: "", // the run whose replay is shown
  population: "", // the run whose population is shown
  hidden: [], // the runs that were unticked
  muted: [], // the curves that a click in the legend has hidden
  // The next three have a list of groups' keys for each environment and grouping.
  drawn: {}, // the groups that the viewer has ticked
  best: {}, // the groups that are drawn until the viewer ticks any
  colours: {}, // the group that has each colour
  zoom: {}, // for each axis its two ends, and for an axis of time also its unit
};

// An address may have been cut short or edited. A value that fails its check is ignored.
const IS_VALID = {
  statistic: (value) => ["mean", "iqm"].includes(value),
  x: (value) => ["steps", "seconds"].includes(value),
  smoothing: (value) => value >= 0 && value <= 10,
  drawn: holdsOnlyLists,
  best: holdsOnlyLists,
  colours: holdsOnlyLists,
  zoom: (value) => Object.values(value).every(isRange),
};

let state = stateInAddress();

function holdsOnlyLists(table) {
  return Object.values(table).every(Array.isArray);
}

function isRange(ends) {
  return Number.isFinite(ends?.[0]) && Number.isFinite(ends?.[1]);
}

// The state that the address's part after # describes, with defaults for all that it lacks.
function stateInAddress() {
  const result = structuredClone(DEFAULTS);
  for (const [name, text] of new URLSearchParams(location.hash.slice(1))) {
    if (!Object.hasOwn(DEFAULTS, name)) continue;
    const value = typeof DEFAULTS[name] === "string" ? text : parseOrNull(text);
    if (value?.constructor !== DEFAULTS[name].constructor) continue;
    if (name in IS_VALID && !IS_VALID[name](value)) continue;
    result[name] = value;
  }
  return result;
}

function parseOrNull(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

// Change the state, and write into the address whatever differs from the defaults.
function remember(changes = {}) {
  Object.assign(state, changes);
  const toText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const parameters = new URLSearchParams();
  for (const name of Object.keys(DEFAULTS)) {
    const text = toText(state[name]);
    if (text !== toText(DEFAULTS[name])) parameters.append(name, text);
  }
  const hash = String(parameters);
  if (hash !== location.hash.slice(1)) history.replaceState(null, "", `#${hash}`);
}

// Change the state, and draw the page again.
function choose(changes) {
  remember(changes);
  wakeUp();
  return draw();
}

// A key for `drawn`, `zoom` or `muted`. It names the open tab, so that each tab keeps its own.
function scoped(...parts) {
  const tab = state.across ? "tasks" : envName();
  return [tab, ...parts].join("|");
}

// A copy of the list that has the item if `isIn`, and otherwise lacks it.
function toggled(list, item, isIn = !list.includes(item)) {
  const result = list.filter((other) => other !== item);
  if (isIn) result.push(item);
  return result;
}
