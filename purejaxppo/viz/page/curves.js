// Metrics over training: the learning curves and the diagnostics.

// A curve for each group and policy that has the metric.
function curvesOf(metric, groups, { statistic, isMain }) {
  const policies = policiesOf(metric), isAlone = allGroups().length === 1;
  const isChosen = ({ name }) => name === state.policy || !policies.some((each) => each.name === state.policy);
  // A policy has the same dashes in every chart, and beside no other group, a colour of its own.
  const allPolicies = [...new Set(["", ...view.page.series.map(([, policy]) => policy)])], { dashes } = view.content;
  return groups.flatMap((group) => policies.flatMap((own) => {
    const stored = group.bands[own.place][statistic] ?? group.bands[own.place].mean, p = allPolicies.indexOf(own.policy);
    if (!stored || !isChosen(own)) return [];
    const [steps, seconds] = stored.slice(0, 2).map(array), [y, low, high] = stored.slice(2).map(array).map(smoothed);
    const hasMembers = state.seeds || (group.isPbt && isMain);
    const dash = dashes[p % dashes.length].map((length) => `${length}px`).join() || "solid";
    return [{
      group, steps, seconds, y, ...(isMain && state.intervals && { low, high }),
      policy: own.policy, who: own.name, label: isAlone && own.name ? "" : group.legend, csv: view.page.csv + group.csv + own.csv,
      style: { color: isAlone && p > 0 ? colour(p) : group.colour, dash },
      isDiverged: group.diverged === group.members.length,
      members: hasMembers ? group.members.flatMap((row) => memberCurve(row, own.place)) : [],
    }];
  }));
}

function memberCurve(row, place) {
  const { member, seed, diverged } = view.page.members, stored = view.page.curves[row];
  if (stored[2 + place] === null) return [];
  const name = words("member", { member: member[row], seed: seed[row] }), y = smoothed(array(stored[2 + place]));
  return [{ name, member: member[row], steps: array(stored[0]), seconds: array(stored[1]), y, isDiverged: diverged[row] }];
}

function coincide(first, second) {
  const isClose = (a, b) => Object.is(a, b) || Math.abs(a - b) <= 1e-5 * Math.abs(a);
  return first.y.length === second.y.length && first.y.every((value, i) => isClose(value, second.y[i]));
}

// Policies with one reward have one curve, and the last drawn would hide the others.
function merged(curves) {
  const kept = [];
  for (const curve of curves) {
    const twin = kept.find((each) => each.group === curve.group && coincide(each, curve));
    if (twin) twin.equals.push(curve.who);
    else kept.push({ ...curve, equals: [curve.who] });
  }
  const name = (curve) => [curve.label, curve.equals.join(" = "), curve.isDiverged && words("diverged")].filter(Boolean).join(", ");
  return kept.map((curve) => ({ ...curve, name: name(curve) }));
}

// Groups keep their own colours, so one may cover another.
function coverage(curves) {
  const covered = curves.filter((curve, i) => curves.slice(i + 1).some((later) => coincide(curve, later)));
  if (!covered.length) return "";
  if (covered.length === curves.length - 1) return words("allEqual");
  return words("covered", { names: covered.map((curve) => curve.name) });
}

function curveTraces(curves, range) {
  // A dot very far off the chart has a place that SVG can't write.
  const far = range && 1e9 * Math.max(...range.map(Math.abs));
  const near = (y) => (far ? y.map((value) => Math.max(-far, Math.min(value, far))) : y);
  const shared = (curve) => entry(curve.group.key, curve.policy);
  const members = (curve) => curve.members.map((each) =>
    ({ x: each[state.x], y: each.y, text: each.name + (each.isDiverged ? `, ${words("diverged")}` : "") }));
  return [
    ...curves.filter((curve) => curve.low).map((curve) => band(curve[state.x], curve.low, curve.high, curve.style.color, shared(curve))),
    ...curves.filter((curve) => curve.members.length).map((curve) =>
      ({ ...bundle(members(curve), curve.style, curve.members.length > 30 ? 0.2 : 0.4), ...shared(curve) })),
    ...curves.map((curve) => line(curve[state.x], near(curve.y), { ...curve.style, width: 2 },
      { ...named(curve.name), hovertemplate: "%{y:.4~g} at %{x:.4~s}", ...shared(curve) })),
  ];
}

// A zoom is kept in the units that it was made in, and shown as the same stretch of training.
function timeAxis(curves) {
  const clock = ([start, end, units]) => {
    if (units === state.x || !IS_VALID.x(units)) return [start, end];
    const at = (value) => extent(curves.map((curve) => interpolated(value, curve[units], curve[state.x])));
    return [at(start)[0], at(end)[1]];
  };
  return { title: state.x === "steps" ? "Environment steps" : "Seconds of training", rangemode: "tozero", clock };
}

// Beyond its points, a curve keeps its mean speed.
function interpolated(value, from, to) {
  const i = from.findIndex((each) => each >= value);
  if (i < 1) return (value * to.at(i)) / from.at(i);
  return to[i - 1] + ((value - from[i - 1]) / (from[i] - from[i - 1])) * (to[i] - to[i - 1]);
}

// The axis that suits the sound curves, and a sentence about any that it cuts off.
function valueAxis(metric, curves) {
  const { range, log } = new Map(view.page.charts).get(metric) ?? {};
  if (log) return [{ type: "log", dtick: 1 }, ""];
  if (metric === "steps_per_second") return [{ rangemode: "tozero", tickformat: "~s" }, ""];
  if (range) {
    const isOff = (value) => value < range[0] || value > range[1], off = curves.filter(({ y }) => isOff(y.findLast(Number.isFinite)));
    return [{ range }, off.length > 0 && words("offChart", { names: off.map((each) => each.name) })];
  }
  const all = curves.flatMap((curve) => [curve, ...curve.members.map((each) => ({ ...each, name: curve.name }))]);
  const sound = all.some((each) => !each.isDiverged) ? all.filter((each) => !each.isDiverged) : all;
  const median = (values) => values.filter(Number.isFinite).sort((a, b) => a - b).find((_, i, { length }) => i === (length - 1) >> 1);
  // Failing that, the first point is from before anything went wrong.
  const usual = (each) => Math.min(median(each.y.map(Math.abs)), each.isDiverged ? Math.abs(each.y[0]) : Infinity);
  // An update that goes wrong can send an algorithm's own numbers beyond all bounds, and leave them finite.
  const limit = /^(episode|eval)_|^info\//.test(metric) ? Infinity : Math.max(100 * median(sound.map(usual)), 1);
  const [low, high] = extent(sound.flatMap((each) => each.y).filter((value) => Math.abs(value) <= limit));
  const span = high - low || Math.abs(high) || 1, isFar = (value) => value < low - 2 * span || value > high + 2 * span;
  const beyond = low <= high ? all.filter((each) => each.y.some(isFar)) : [];
  // The bands of two or three seeds can be so wide that they would flatten the curves.
  const [bottom, top] = extent([low, high, ...sound.flatMap((each) => [each.low ?? [], each.high ?? []].flat())]);
  const fitted = [Math.max(bottom, low - span) - span / 10, Math.min(top, high + span) + span / 10];
  if (!beyond.length) return [high > low && (bottom < fitted[0] || top > fitted[1]) ? { range: fitted } : {}, ""];
  return [{ range: fitted }, words("offChart", { names: beyond.map((each) => each.name) })];
}

// The points in sight, each after the names that Python has written out for a file.
function curvesFile(curves, statistic, [start, end]) {
  const lines = (names, { y, low, high, member, ...time }) => y.flatMap((value, i) => {
    const isShown = Number.isFinite(value) && start <= time[state.x][i] && time[state.x][i] <= end;
    return isShown ? [names + numbersLine([time.steps[i], time.seconds[i], value, low?.[i], high?.[i], member])] : [];
  });
  const shown = curves.filter(({ group, policy }) => entry(group.key, policy).visible === true);
  return view.content.files.curves[statistic] + shown.flatMap((curve) => [curve, ...curve.members].flatMap((each) => lines(curve.csv, each))).join("");
}

function plotCurves(node, metric, curves, { id, statistic, notes = [], y, ...layout }) {
  const shown = merged(curves), [axis, cut] = valueAxis(metric, shown), title = titleOf(metric);
  const twins = shown.find((curve) => curve.equals.length > 1)?.equals;
  const remarks = [...notes, twins && words("twins", { names: twins }), coverage(shown), cut];
  say(noteOf(node), remarks);
  const caption = words("curves", { title, env: envName(), statistic: view.content.statistics[statistic] });
  return plot(node, curveTraces(shown, axis.range), {
    id, x: timeAxis(curves), y: { ...y, ...axis, scope: metric }, hasLegend: true, ...layout,
    files: {
      subject: `${title} ${state.by} ${statistic} against ${state.x}`.toLowerCase(),
      caption: [caption, state.smoothing && words("smoothed", { percent: 2 * state.smoothing }), ...remarks].filter(Boolean).join(" "),
      csv: () => curvesFile(curves, statistic, node.layout.xaxis.range),
    },
  });
}

// Why some groups have no curve of the metric.
function missingCurves(metric, groups, curves) {
  const lacking = groups.filter((group) => !curves.some((curve) => curve.group === group));
  const byReason = Map.groupBy(lacking, (group) => group.lacks[metric] ?? "notLogged");
  return [...byReason].map(([reason, own]) => words(reason, { names: own.map((group) => group.legend) }));
}

function drawCurves(groups) {
  const { metric, statistic } = state, all = allGroups().length;
  const curves = curvesOf(metric, groups, { statistic, isMain: true });
  $("#learning figure").hidden = !curves.length;
  say($("#no-curves"), missingCurves(metric, groups, curves), !groups.length && words("noneDrawn"));
  if (!curves.length) return;
  const hasBand = curves.some((curve) => curve.low), hasPopulation = groups.some((group) => group.isPbt);
  const notes = [
    groups.length < all && words("someDrawn", { shown: groups.length, all }),
    hasBand ? words("band", view.page) : state.intervals && !hasPopulation && words("noBand"),
    hasPopulation && words("population"),
    groups.some((group) => group.diverged > 0 && group.diverged < group.members.length) && words("withoutDiverged"),
    state.x === "seconds" && curves.some((curve) => curve.group.isOutside) && words("noTimes"),
    metric === "episode_return" && curves.some((curve) => curve.policy) && words("perAgent"),
  ];
  return plotCurves($("#curves"), metric, curves, { id: "curves", statistic, notes, y: { title: titleOf(metric) } });
}

function drawDiagnostics(groups) {
  const found = view.page.charts
    .map(([metric, { title = metric }]) => ({ metric, title, curves: curvesOf(metric, groups, { statistic: "mean" }) }))
    .filter(({ curves }) => curves.length);
  $("#diagnostics").hidden = !found.length;
  return chartsIn($("#diagnostics .grid"), found.map(({ metric }) => metric)).map((node, i) => {
    const { metric, title, curves } = found[i], notes = missingCurves(metric, groups.filter((group) => !group.isOutside), curves);
    return plotCurves(node, metric, curves, { id: metric, statistic: "mean", title, notes, y: { tickformat: "~g" } });
  });
}

// The returns, then the environment's and the extensions' metrics, and then the rest.
function drawControls() {
  const isOwn = (metric) => metric.includes("/"), order = [...new Set([...view.page.metrics.map(([metric]) => metric), state.metric])];
  const metrics = [...order.slice(0, 2), ...order.filter(isOwn), ...order.slice(2).filter((metric) => !isOwn(metric))];
  fillSelect("metric", metrics.map((metric) => [metric, titleOf(metric)]));
  fillSelect("by", view.page.groupings.map(({ name, title }) => [name, title]));
  const policies = policiesOf(state.metric).filter(({ name }) => name);
  fillSelect("policy", [["", "all"], ...policies.map(({ name }) => [name])]);
  $("[name=policy]").parentNode.hidden = policies.length < 2;
  for (const name of ["statistic", "x", "smoothing"]) if ($(`[name=${name}]`).value !== String(state[name])) $(`[name=${name}]`).value = state[name];
  for (const name of ["intervals", "seeds"]) $(`[name=${name}]`).checked = state[name];
}
