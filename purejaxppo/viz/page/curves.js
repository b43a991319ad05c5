// Metrics over training: the learning curves and the diagnostics.
//
// A group is the seeds of one method, and a band is a curve's shaded confidence interval. `state`
// is what the viewer has chosen, and `view.page` is the data of the open environment.

// A curve for each group and each chosen policy that has the metric. Only the main chart has
// intervals, and a line for each member of a population.
function curvesOf(metric, groups, { statistic, isMain }) {
  const policies = chosenPolicies(metric);
  const isOnlyGroup = allGroups().length === 1;
  const curves = [];
  for (const group of groups) {
    for (const { policy, index, name, csv } of policies) {
      const stored = group.bands[index][statistic] ?? group.bands[index].mean;
      if (!stored) continue;
      const [steps, seconds, y, low, high] = stored.map(array);
      const curve = {
        group,
        steps,
        seconds,
        y: smoothed(y),
        policy,
        policyName: name,
        label: isOnlyGroup && name ? "" : group.legend,
        csv: view.page.csv + group.csv + csv,
        style: lineStyle(group, policy, isOnlyGroup),
        isDiverged: group.diverged === group.members.length,
        members: [],
      };
      if (low && isMain && state.intervals) {
        curve.low = smoothed(low);
        curve.high = smoothed(high);
      }
      if (state.seeds || (group.isPbt && isMain)) curve.members = memberCurves(group, index);
      curves.push(curve);
    }
  }
  return curves;
}

// The policy that the viewer has chosen if it has the metric, and otherwise all that have it.
function chosenPolicies(metric) {
  const policies = policiesOf(metric);
  const chosen = policies.filter(({ name }) => name === state.policy);
  return chosen.length ? chosen : policies;
}

// A curve's colour and dashes. A policy has the same dashes in every chart, and if there is only
// one group, also its own colour.
function lineStyle(group, policy, isOnlyGroup) {
  const allPolicies = unique(["", ...view.page.series.map(([, name]) => name)]);
  const index = allPolicies.indexOf(policy);
  const { dashes } = view.content;
  const pattern = dashes[index % dashes.length];
  return {
    color: isOnlyGroup && index > 0 ? colour(index) : group.colour,
    dash: pattern.length ? pattern.map((length) => `${length}px`).join(",") : "solid",
  };
}

function memberCurves(group, seriesIndex) {
  const curves = [];
  for (const row of group.members) {
    const [steps, seconds, ...bySeries] = view.page.curves[row];
    if (bySeries[seriesIndex] === null) continue;
    const { member, seed, diverged } = rowAt(view.page.members, row);
    curves.push({
      name: words("member", { member, seed }),
      member,
      steps: array(steps),
      seconds: array(seconds),
      y: smoothed(array(bySeries[seriesIndex])),
      isDiverged: diverged,
    });
  }
  return curves;
}

// Whether two curves have the same values, apart from rounding.
function coincide(first, second) {
  if (first.y.length !== second.y.length) return false;
  const isClose = (a, b) => Object.is(a, b) || Math.abs(a - b) <= 1e-5 * Math.abs(a);
  return first.y.every((value, i) => isClose(value, second.y[i]));
}

// Merge each group's equal curves into one, with the `policyNames` that it stands for and a `name`.
// Policies that share a reward have equal curves, and the last drawn would hide the others.
function mergeEqualCurves(curves) {
  const merged = [];
  for (const curve of curves) {
    const equal = merged.find((other) => other.group === curve.group && coincide(other, curve));
    if (equal) equal.policyNames.push(curve.policyName);
    else merged.push({ ...curve, policyNames: [curve.policyName] });
  }
  for (const curve of merged) {
    const parts = [curve.label, curve.policyNames.join(" = ")];
    if (curve.isDiverged) parts.push(words("diverged"));
    curve.name = parts.filter(Boolean).join(", ");
  }
  return merged;
}

function namesOf(curves) {
  return curves.map((curve) => curve.name);
}

// A sentence that names the curves which are hidden behind an equal curve of another group, or "".
function coveredSentence(curves) {
  const covered = [];
  for (const [i, curve] of curves.entries()) {
    const drawnLater = curves.slice(i + 1);
    if (drawnLater.some((other) => coincide(curve, other))) covered.push(curve);
  }
  if (!covered.length) return "";
  if (covered.length === curves.length - 1) return words("allEqual");
  return words("covered", { names: namesOf(covered) });
}

// Plotly's traces for the curves: the intervals at the back, the members' thin lines above them,
// and the curves on top.
function curveTraces(curves, range) {
  const bands = [];
  const members = [];
  const lines = [];
  for (const curve of curves) {
    const x = curve[state.x];
    const shared = legendGroup(curve.group.key, curve.policy);
    if (curve.low) bands.push(bandTrace(x, curve.low, curve.high, curve.style.color, shared));
    if (curve.members.length) members.push({ ...membersTrace(curve), ...shared });
    const more = { ...named(curve.name), hovertemplate: "%{y:.4~g} at %{x:.4~s}", ...shared };
    lines.push(lineTrace(x, clippedFarOutside(curve.y, range), { ...curve.style, width: 2 }, more));
  }
  return [...bands, ...members, ...lines];
}

function membersTrace(curve) {
  const lines = [];
  for (const member of curve.members) {
    let text = member.name;
    if (member.isDiverged) text += `, ${words("diverged")}`;
    lines.push({ x: member[state.x], y: member.y, text });
  }
  const opacity = lines.length > 30 ? 0.2 : 0.4;
  return manyLinesTrace(lines, curve.style, opacity);
}

// Clip the values that lie very far outside `range`, since SVG can't write their coordinates.
function clippedFarOutside(values, range) {
  if (!range) return values;
  const limit = 1e9 * Math.max(Math.abs(range[0]), Math.abs(range[1]));
  if (!limit) return values;
  return values.map((value) => Math.max(-limit, Math.min(value, limit)));
}

// The x axis, in steps or in seconds. A zoom is stored in the unit that it was made in, and shown
// as the same stretch of training in either.
function timeAxis(curves) {
  function convertZoom([start, end, unit]) {
    if (unit === state.x || !IS_VALID.x(unit)) return [start, end];
    const onEachCurve = (value) =>
      curves.map((curve) => interpolated(value, curve[unit], curve[state.x]));
    const [earliest] = extent(onEachCurve(start));
    const [, latest] = extent(onEachCurve(end));
    return [earliest, latest];
  }
  const title = state.x === "steps" ? "Environment steps" : "Seconds of training";
  return { title, rangemode: "tozero", convertZoom };
}

// Convert a time between two units, given a curve's points in both. Before the first point and
// after the last, the curve is taken to keep its mean speed.
function interpolated(value, from, to) {
  const next = from.findIndex((time) => time >= value);
  if (next === 0) return (value * to[0]) / from[0];
  if (next === -1) return (value * to.at(-1)) / from.at(-1);
  const share = (value - from[next - 1]) / (from[next] - from[next - 1]);
  return to[next - 1] + share * (to[next] - to[next - 1]);
}

// The y `axis` for a metric's curves, and those curves that are partly `offChart` with it.
function valueAxis(metric, curves) {
  const { range, log } = new Map(view.page.charts).get(metric) ?? {};
  if (log) return { axis: { type: "log", dtick: 1 }, offChart: [] };
  if (metric === "steps_per_second") {
    return { axis: { rangemode: "tozero", tickformat: "~s" }, offChart: [] };
  }
  if (!range) return fittedAxis(metric, curves);
  const offChart = curves.filter((curve) => {
    const last = curve.y.findLast(Number.isFinite);
    return last < range[0] || last > range[1];
  });
  return { axis: { range }, offChart };
}

// A y axis that fits the lines which didn't diverge, so that neither diverged lines nor wide bands
// flatten them. `offChart` lists the lines that leave it.
function fittedAxis(metric, curves) {
  const lines = [];
  for (const curve of curves) {
    lines.push(curve);
    for (const member of curve.members) lines.push({ ...member, name: curve.name });
  }
  let healthy = lines.filter((line) => !line.isDiverged);
  if (!healthy.length) healthy = lines;

  const limit = largestPlausible(metric, healthy);
  const values = healthy.flatMap((line) => line.y);
  const [low, high] = extent(values.filter((value) => Math.abs(value) <= limit));
  if (low > high) return { axis: {}, offChart: [] }; // there is no value at all
  const span = high - low || Math.abs(high) || 1;
  const isFar = (value) => value < low - 2 * span || value > high + 2 * span;
  const offChart = lines.filter((line) => line.y.some(isFar));

  // The bands of two or three seeds can be very wide, so they get at most one span on each side.
  const bandEdges = healthy
    .filter((line) => line.low)
    .flatMap((line) => [...line.low, ...line.high]);
  const [bottom, top] = extent([low, high, ...bandEdges]);
  const padding = span / 10;
  const range = [Math.max(bottom, low - span) - padding, Math.min(top, high + span) + padding];
  const cutsBands = high > low && (bottom < range[0] || top > range[1]);
  return { axis: offChart.length || cutsBands ? { range } : {}, offChart };
}

// The size above which the y axis ignores a value: 100 times the usual size. A bad update can make
// an algorithm's own metrics huge but finite. An environment's metrics have no such limit.
function largestPlausible(metric, lines) {
  if (/^(episode|eval)_|^info\//.test(metric)) return Infinity;
  const usualSizes = lines.map((line) => {
    const size = median(line.y.map(Math.abs));
    // A diverged line's first point is from before anything went wrong.
    return line.isDiverged ? Math.min(size, Math.abs(line.y[0])) : size;
  });
  return Math.max(100 * median(usualSizes), 1);
}

// The median of the finite values. Of an even number, it is the lower of the two middle ones.
function median(values) {
  const sorted = ascending(values.filter(Number.isFinite));
  return sorted[Math.floor((sorted.length - 1) / 2)];
}

// A CSV file of the points that are in sight. Python has written the names that begin each line.
function curvesFile(curves, statistic, [start, end]) {
  let text = view.content.files.curves[statistic];
  for (const curve of curves) {
    if (legendGroup(curve.group.key, curve.policy).visible !== true) continue;
    for (const line of [curve, ...curve.members]) {
      const { steps, seconds, y, low, high, member } = line;
      for (const [i, time] of line[state.x].entries()) {
        if (Number.isFinite(y[i]) && start <= time && time <= end) {
          text +=
            curve.csv + numbersLine([steps[i], seconds[i], y[i], low?.[i], high?.[i], member]);
        }
      }
    }
  }
  return text;
}

// Draw one metric's curves in `node`. `notes` are sentences for below the chart. Other options are
// those of `plot`.
function plotCurves(node, metric, curves, { id, statistic, notes = [], y, ...layout }) {
  const shown = mergeEqualCurves(curves);
  const { axis, offChart } = valueAxis(metric, shown);

  const remarks = [...notes];
  const merged = shown.find((curve) => curve.policyNames.length > 1);
  if (merged) remarks.push(words("twins", { names: merged.policyNames }));
  remarks.push(coveredSentence(shown));
  if (offChart.length) remarks.push(words("offChart", { names: namesOf(offChart) }));
  say(noteOf(node), remarks);

  const title = titleOf(metric);
  const caption = [
    words("curves", { title, env: envName(), statistic: view.content.statistics[statistic] }),
  ];
  if (state.smoothing) caption.push(words("smoothed", { percent: 2 * state.smoothing }));
  caption.push(...remarks.filter(Boolean));

  return plot(node, curveTraces(shown, axis.range), {
    id,
    x: timeAxis(curves),
    y: { ...y, ...axis, scope: metric },
    hasLegend: true,
    ...layout,
    files: {
      subject: `${title} ${state.by} ${statistic} against ${state.x}`.toLowerCase(),
      caption: caption.join(" "),
      csv: () => curvesFile(curves, statistic, node.layout.xaxis.range),
    },
  });
}

// Sentences that say why some groups have no curve of the metric.
function missingCurves(metric, groups, curves) {
  const drawn = new Set(curves.map((curve) => curve.group));
  const missing = groups.filter((group) => !drawn.has(group));
  const byReason = Map.groupBy(missing, (group) => group.lacks[metric] ?? "notLogged");
  const sentences = [];
  for (const [reason, affected] of byReason) {
    sentences.push(words(reason, { names: affected.map((group) => group.legend) }));
  }
  return sentences;
}

function drawCurves(groups) {
  const { metric, statistic } = state;
  const curves = curvesOf(metric, groups, { statistic, isMain: true });
  $("#learning figure").hidden = !curves.length;
  say($("#no-curves"), groups.length ? missingCurves(metric, groups, curves) : words("noneDrawn"));
  if (!curves.length) return;
  const notes = curveNotes(groups, curves);
  return plotCurves($("#curves"), metric, curves, {
    id: "curves",
    statistic,
    notes,
    y: { title: titleOf(metric) },
  });
}

// The sentences below the main chart.
function curveNotes(groups, curves) {
  const notes = [];
  const all = allGroups().length;
  if (groups.length < all) notes.push(words("someDrawn", { shown: groups.length, all }));

  const hasPopulation = groups.some((group) => group.isPbt);
  if (curves.some((curve) => curve.low)) {
    notes.push(words("band", { interval: view.page.interval }));
  } else if (state.intervals && !hasPopulation) {
    notes.push(words("noBand"));
  }
  if (hasPopulation) notes.push(words("population"));

  if (groups.some((group) => group.diverged > 0 && group.diverged < group.members.length)) {
    notes.push(words("withoutDiverged"));
  }
  if (state.x === "seconds" && curves.some((curve) => curve.group.isOutside)) {
    notes.push(words("noTimes"));
  }
  if (state.metric === "episode_return" && curves.some((curve) => curve.policy)) {
    notes.push(words("perAgent"));
  }
  return notes;
}

// Draw a small chart for each metric that the algorithms ask for, such as the entropy.
function drawDiagnostics(groups) {
  const charts = [];
  for (const [metric, { title = metric }] of view.page.charts) {
    const curves = curvesOf(metric, groups, { statistic: "mean", isMain: false });
    if (curves.length) charts.push({ metric, title, curves });
  }
  $("#diagnostics").hidden = !charts.length;
  const metrics = charts.map(({ metric }) => metric);
  const nodes = chartsIn($("#diagnostics .grid"), metrics);
  const ourGroups = groups.filter((group) => !group.isOutside);
  return charts.map(({ metric, title, curves }, i) => {
    const notes = missingCurves(metric, ourGroups, curves);
    return plotCurves(nodes[i], metric, curves, {
      id: metric,
      statistic: "mean",
      title,
      notes,
      y: { tickformat: "~g" },
    });
  });
}

// The metrics in the order of their list: the two returns, then the environment's and the
// extensions' metrics, then the rest.
function orderedMetrics() {
  const offered = view.page.metrics.map(([metric]) => metric);
  const [firstReturn, secondReturn, ...others] = unique([...offered, state.metric]);
  const withPrefix = others.filter((metric) => metric.includes("/"));
  const rest = others.filter((metric) => !metric.includes("/"));
  return [firstReturn, secondReturn, ...withPrefix, ...rest];
}

function drawControls() {
  const metrics = orderedMetrics().map((metric) => [metric, titleOf(metric)]);
  fillSelect("metric", metrics);
  const groupings = view.page.groupings.map(({ name, title }) => [name, title]);
  fillSelect("by", groupings);
  const policies = policiesOf(state.metric).filter(({ name }) => name);
  fillSelect("policy", [["", "all"], ...policies.map(({ name }) => [name])]);
  $("[name=policy]").parentNode.hidden = policies.length < 2;

  for (const name of ["statistic", "x", "smoothing"]) {
    const control = $(`[name=${name}]`);
    if (control.value !== String(state[name])) control.value = state[name];
  }
  $("[name=intervals]").checked = state.intervals;
  $("[name=seeds]").checked = state.seeds;
}
