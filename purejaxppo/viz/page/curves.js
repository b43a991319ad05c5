// Metrics over training: the learning curves and the diagnostics.

const DASHES = ["solid", "dash", "dot", "dashdot"], DASH_NAMES = ["solid", "dashed", "dotted", "dash-dotted"];

// A curve for each group and policy that has the metric.
function curvesOf(metric, groups, { statistic, isMain }) {
  const policies = policiesOf(metric), isAlone = allGroups().length === 1;
  const isChosen = ({ name }) => name === state.policy || !policies.some((each) => each.name === state.policy);
  return groups.flatMap((group) => policies.flatMap((own) => {
    const p = allPolicies().indexOf(own.policy);
    const stored = group.bands[own.place][statistic] ?? group.bands[own.place].mean;
    if (!stored || !isChosen(own)) return [];
    const [steps, seconds] = stored.slice(0, 2).map(array), [y, low, high] = stored.slice(2).map(array).map(smoothed);
    const hasMembers = state.seeds || (group.isPbt && isMain);
    return [{
      group, steps, seconds, y, ...(isMain && state.intervals && { low, high }),
      policy: own.policy, who: own.name, label: isAlone && own.name ? "" : group.legend,
      style: { color: group.colour, dash: DASHES[p % DASHES.length] },
      isDiverged: group.diverged === group.members.length,
      members: hasMembers ? group.members.flatMap((row) => memberCurve(row, own.place)) : [],
    }];
  }));
}

function memberCurve(row, place) {
  const { member, seed, diverged } = view.page.members, stored = view.page.curves[row];
  if (stored[2 + place] === null) return [];
  const name = `member ${member[row]}, seed ${seed[row]}`, y = smoothed(array(stored[2 + place]));
  return [{ name, steps: array(stored[0]), seconds: array(stored[1]), y, isDiverged: diverged[row] }];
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
  const name = (curve) => [curve.label, curve.equals.join(" = "), curve.isDiverged && "diverged"].filter(Boolean).join(", ");
  return kept.map((curve) => ({ ...curve, name: name(curve) }));
}

// Groups keep their own colours, so one may cover another.
function coverage(curves) {
  const covered = curves.filter((curve, i) => curves.slice(i + 1).some((later) => coincide(curve, later)));
  if (!covered.length) return "";
  if (covered.length === curves.length - 1) return "All curves are equal.";
  return `Hidden behind an equal curve: ${quoted(covered.map((curve) => curve.name))}.`;
}

function curveTraces(curves, range) {
  // A dot very far off the chart has a place that SVG can't write.
  const far = range && 1e9 * Math.max(...range.map(Math.abs));
  const near = (y) => (far ? y.map((value) => Math.max(-far, Math.min(value, far))) : y);
  const shared = (curve) => entry(curve.group.key, curve.policy);
  const members = (curve) => curve.members.map((each) =>
    ({ x: each[state.x], y: each.y, text: each.name + (each.isDiverged ? ", diverged" : "") }));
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
    return [{ range }, off.length > 0 && `Off the chart at the end: ${quoted(off.map((each) => each.name))}.`];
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
  const [farthest] = extent(beyond.flatMap((each) => each.y).filter(isFar)).sort((a, b) => Math.abs(b) - Math.abs(a));
  const names = quoted(beyond.map((each) => each.name));
  return [{ range: fitted }, `Off the chart, as far as ${formatted(farthest)}: ${names}.`];
}

function curveRows(curves, statistic, [start, end]) {
  const heads = ["environment", "group", "policy", "step", "seconds", statistic, `${statistic}_low`, `${statistic}_high`];
  // Curves are float32, whose further digits mean nothing.
  const short = (value) => (Number.isFinite(value) ? Number(value.toPrecision(8)) : null);
  const rows = (label, policy, { y, low, high, ...time }) => y.flatMap((value, i) => {
    const isShown = Number.isFinite(value) && start <= time[state.x][i] && time[state.x][i] <= end;
    return isShown ? [[envName(), label, policy, ...[time.steps[i], time.seconds[i], value, low?.[i], high?.[i]].map(short)]] : [];
  });
  return [heads, ...curves.filter(({ group, policy }) => entry(group.key, policy).visible === true).flatMap((curve) => [
    ...rows(curve.group.legend, curve.policy, curve),
    ...curve.members.flatMap((each) => rows(`${curve.group.legend}, ${each.name}`, curve.policy, each)),
  ])];
}

function plotCurves(node, metric, curves, { id, statistic, notes = [], y, ...layout }) {
  const shown = merged(curves), [axis, cut] = valueAxis(metric, shown), title = titleOf(metric);
  const twins = shown.find((curve) => curve.equals.length > 1)?.equals;
  const remarks = [...notes, twins && `The curves of ${listed(twins)} are equal, and are drawn as one.`, coverage(shown), cut];
  say(noteOf(node), remarks);
  const [fewest, most] = extent(curves.map((curve) => (curve.group.isPbt ? 1 : curve.group.seeds || curve.group.members.length)));
  const over = most > 1 ? `the ${statistic === "iqm" ? "interquartile " : ""}mean of ${listed([`${fewest}`, `${most}`]).replace("and", "to")} seeds` : "one seed";
  const smoothing = state.smoothing && `Smoothed over ${2 * state.smoothing}% of training.`;
  const by = grouping().name === EVERYTHING ? "" : ` by ${grouping().name}`;
  return plot(node, curveTraces(shown, axis.range), {
    id, x: timeAxis(curves), y: { ...y, ...axis, scope: metric }, ...layout,
    files: {
      subject: `${title}${by} ${statistic} against ${state.x}`.toLowerCase(),
      caption: [`${title} in ${envName()}: ${over}.`, smoothing, ...remarks].filter(Boolean).join(" "),
      csv: () => curveRows(curves, statistic, node.layout.xaxis.range),
    },
  });
}

function hasBegun(group) {
  return group.members.some((row) => array(view.page.curves[row][0]).length);
}

// Why these groups have no curve of the metric, and what to do.
function whyNoCurve(metric, groups) {
  const names = groups.flatMap((group) => group.members.map((row) => view.page.members.run_name[row]));
  const runs = view.page.runs.filter((run) => names.includes(run.name)), begun = runs.filter((run) => run.metrics.length);
  const named = (some) => listed(some.map((run) => run.name));
  const next = runs.some((run) => ["training", "compiling"].includes(run.status)) ? "It will appear as training goes on." : "Train on with purejaxppo resume.";
  const who = quoted(groups.map((group) => group.label)), isFinished = runs.every((run) => run.status === "finished");
  if (groups[0].isOutside) return `The table of ${who} has no ${groups.some(hasBegun) ? `curve of ${metric}` : "steps, and so no curve"}.`;
  if (!groups.some(hasBegun)) return `No iteration of ${begun.length ? who : named(runs)} has been logged yet. ${next}`;
  const unevaluated = begun.filter((run) => !run.evalEvery);
  if (metric.startsWith("eval_") && unevaluated.length) {
    return `Without eval_every, nothing is evaluated during the training of ${named(unevaluated)}. ` +
      "Show the training return, or train with --eval-every 10.";
  }
  if (!begun.some((run) => run.metrics.includes(metric))) return `${metric} isn't logged by ${named(begun)}. Choose another metric to show.`;
  if (groups.every((group) => group.diverged === group.members.length)) return `There is no curve of ${who}, which diverged before it had one.`;
  if (metric.startsWith("eval_")) return `The first evaluation of ${who} comes after ${begun[0].evalEvery} iterations. ${isFinished ? "Train for longer." : next}`;
  const hasReturn = (group) => policiesOf("episode_return").some(({ place }) => group.bands[place].mean);
  if (/^(episode_|info\/)/.test(metric) && !groups.some(hasReturn)) return `No episode has ended yet in ${who}. ${isFinished ? "Train for longer." : next}`;
  return `${metric} has no value in ${who}. Choose another metric to see ${groups.length > 1 ? "them" : "it"}.`;
}

function whyNoGroup() {
  const gone = drawnKeys().filter(Boolean);
  return `${gone.length ? "The ticked rows are no longer here" : "No row is ticked"}. Tick one in the ranking, or press “Draw the best”.`;
}

function drawCurves(groups) {
  const { metric, statistic } = state, total = allGroups().length;
  const curves = curvesOf(metric, groups, { statistic, isMain: true });
  const lacking = groups.filter((group) => !curves.some((curve) => curve.group === group));
  $("#learning figure").hidden = !curves.length;
  const kinds = Map.groupBy(lacking, (group) => `${group.isOutside} ${hasBegun(group)}`);
  const unseen = [...new Set(allGroups().flatMap((row) => row.runs))].filter((name) => !groups.some((group) => group.runs.includes(name)));
  const cause = state.drawn[scoped(grouping().name)] ? "you chose the rows" : "all colours are taken";
  say(
    $("#no-curves"), [...kinds.values()].map((own) => whyNoCurve(metric, own)),
    groups.length ? unseen.length > 0 && `Not drawn, since ${cause}: ${quoted(unseen)}. Tick any row in the ranking.` : whyNoGroup(),
  );
  if (!curves.length) return;
  const hasTotal = curves.some((curve) => curve.who === view.content.total);
  const notes = [
    groups.length < total && `${groups.length} of ${total} groups are drawn.`,
    curves.some((curve) => curve.low) && `A band is the ${view.page.interval} over seeds.`,
    state.x === "seconds" && curves.some((curve) => curve.group.isOutside) && "Outside curves have no times.",
    grouping().name !== EVERYTHING && grouping().notes.join(" "),
    groups.some((group) => group.isPbt)
      ? "A population's members aren't independent, so each is drawn, with no interval."
      : groups.every((group) => group.seeds <= 1) && "One seed gives no interval.",
    metric === "episode_return" && curves.some((curve) => curve.policy) &&
      `A policy's curve is the return of one of its agents${hasTotal ? "" : ", while a score sums over all"}.`,
  ];
  return plotCurves($("#curves"), metric, curves, {
    id: "curves", statistic, notes, y: { title: titleOf(metric) },
    hasLegend: true,
  });
}

function drawDiagnostics(groups) {
  const found = view.page.charts
    .map(([metric, { title = metric }]) => ({ metric, title, curves: curvesOf(metric, groups, { statistic: "mean" }) }))
    .filter(({ curves }) => curves.length);
  $("#diagnostics").hidden = !found.length;
  const policies = [...new Set(found.flatMap(({ curves }) => curves.map((curve) => curve.policy)))].filter(Boolean);
  const dashes = policies.map((policy) => `${policy} is ${DASH_NAMES[allPolicies().indexOf(policy) % DASHES.length]}`);
  say($("#diagnostics > .note"), "Means over seeds, in the colours of the learning curves.", dashes.length > 0 && `Policy ${listed(dashes, 8)}.`);
  return chartsIn($("#diagnostics .grid"), found.map(({ metric }) => metric)).map((node, i) => {
    const { metric, title, curves } = found[i];
    // Algorithms log different metrics.
    const without = groups.filter((group) => !group.isOutside && !curves.some((curve) => curve.group === group));
    const notes = [without.length > 0 && `No value in ${quoted(without.map((group) => group.label))}.`];
    return plotCurves(node, metric, curves, { id: metric, statistic: "mean", title, notes, y: { tickformat: "~g" } });
  });
}

// The returns, and then all else that some run logs.
function drawControls() {
  const logged = [...view.content.returns, ...view.page.series].map(([metric]) => metric);
  const isOwn = (metric) => metric.includes("/"), order = [...new Set([...logged, state.metric])];
  const metrics = [...order.slice(0, 2), ...order.filter(isOwn), ...order.slice(2).filter((metric) => !isOwn(metric))];
  fillSelect("metric", metrics.map((metric) => [metric, titleOf(metric)]));
  fillSelect("by", view.page.groupings.map(({ name }) => [name]));
  const policies = policiesOf(state.metric).filter(({ name }) => name);
  fillSelect("policy", [["", "all"], ...policies.map(({ name }) => [name])]);
  $("[name=policy]").parentNode.hidden = policies.length < 2;
  for (const name of ["statistic", "x", "smoothing"]) if ($(`[name=${name}]`).value !== String(state[name])) $(`[name=${name}]`).value = state[name];
  for (const name of ["intervals", "seeds"]) $(`[name=${name}]`).checked = state[name];
}
