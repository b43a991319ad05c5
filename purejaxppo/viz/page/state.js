// All that the viewer has chosen. It lives in the address, so it survives a reload and can be sent.

const DEFAULTS = {
  env: "", across: false, study: "",
  metric: "episode_return", by: "", statistic: "mean", x: "steps", policy: "",
  smoothing: 0, intervals: true, seeds: false,
  heat: "", replay: "", population: "",
  hidden: [], // the runs that were unticked
  muted: [], // curves that a click in the legend has hidden
  drawn: {}, // by environment and grouping: the keys of the groups that the viewer has ticked
  best: {}, // the like, until the viewer ticks any
  colours: {}, // the like, for the group that has each colour
  zoom: {}, // by axis: its two ends, and for time, what they count
};
// An address may have been cut short or edited, and what makes no sense is then passed over.
const IS_VALID = {
  statistic: (value) => ["mean", "iqm"].includes(value),
  x: (value) => ["steps", "seconds"].includes(value),
  smoothing: (value) => value >= 0 && value <= 10,
  drawn: (value) => Object.values(value).every(Array.isArray),
  best: (value) => IS_VALID.drawn(value),
  colours: (value) => IS_VALID.drawn(value),
  zoom: (value) => Object.values(value).every((ends) => [0, 1].every((i) => Number.isFinite(ends?.[i]))),
};

let state = stateInAddress();

function stateInAddress() {
  const found = structuredClone(DEFAULTS);
  for (const [name, text] of new URLSearchParams(location.hash.slice(1))) {
    if (!Object.hasOwn(DEFAULTS, name)) continue;
    const value = typeof DEFAULTS[name] === "string" ? text : parsed(text);
    if (value?.constructor === DEFAULTS[name].constructor && (IS_VALID[name]?.(value) ?? true)) found[name] = value;
  }
  return found;
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function remember(changes = {}) {
  Object.assign(state, changes);
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const chosen = Object.keys(DEFAULTS).filter((name) => text(state[name]) !== text(DEFAULTS[name]));
  const hash = String(new URLSearchParams(chosen.map((name) => [name, text(state[name])])));
  if (hash !== location.hash.slice(1)) history.replaceState(null, "", `#${hash}`);
}

function choose(changes) {
  remember(changes);
  wakeUp();
  return draw();
}

// A key of `drawn`, `zoom` or `muted`. Each environment keeps its own.
function scoped(...parts) {
  return [state.across ? "tasks" : envName(), ...parts].join("|");
}

function toggled(list, entry, isIn = !list.includes(entry)) {
  return [...list.filter((each) => each !== entry), ...(isIn ? [entry] : [])];
}
