// Plotly traces and layouts. A chart's zoom is read from the state, and written back to it.
//
// A trace is Plotly's word for one set of points or lines. The state is what the viewer has chosen.

const GREY = "#8c959f";
const RED = "#cf222e";
const PLOT_CONFIG = {
  displaylogo: false,
  showTips: false,
  doubleClick: "autosize",
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d"]],
};

// Draw the traces in `node`, and return a promise that is kept once they are drawn. The options:
//   id: The chart's name in the state.
//   files: What `offerFiles` takes.
//   x, y: Plotly's settings of each axis. An axis may also have a `scope`, which names what its
//     numbers mean, or if it counts time, a function `convertZoom` from a stored zoom to a range.
//   title: The heading.
//   hasLegend: Whether the named traces get a legend.
//   legend: Entries to show in the legend instead.
// Any other option goes into Plotly's layout.
function plot(node, traces, options) {
  const { id, files, x = {}, y = {}, title, hasLegend, legend, ...layout } = options;
  node.zoomKeys = { xaxis: zoomKey(id, "x", x), yaxis: zoomKey(id, "y", y) };
  node.countsTime = Boolean(x.convertZoom);
  const isNew = !node.layout;
  const titleLines = wrapped(title || "", node.clientWidth / 8);
  const fullLayout = {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1f2328" },
    margin: { l: 52, r: 12, t: 16 + 16 * titleLines.length, b: 40 },
    title: { text: linesAsText(titleLines), x: 0, xref: "paper", font: { size: 13 } },
    xaxis: axisLayout(x, state.zoom[node.zoomKeys.xaxis]),
    yaxis: axisLayout(y, state.zoom[node.zoomKeys.yaxis]),
    width: node.clientWidth,
    height: node.clientHeight,
    dragmode: node.layout?.dragmode ?? "zoom",
    showlegend: false, // the page draws its own legend, since Plotly's can't wrap a name
    hoverlabel: { namelength: -1 },
    ...layout,
  };
  const done = Plotly.react(node, traces, fullLayout, PLOT_CONFIG);
  if (isNew) listenTo(node);
  node.legend = legend ?? traces.filter((trace) => trace.name).map(legendItem);
  drawLegend(node, hasLegend || legend ? node.legend : []);
  offerFiles(node, files);
  return done;
}

// The key under which the state stores one axis's zoom. It names what the axis shows, so the zoom
// ends when that changes. A zoom in time also outlasts a change of unit.
function zoomKey(id, letter, axis) {
  if (axis.convertZoom) return scoped(id, letter);
  const meaning = [axis.scope ?? axis.title, axis.type].filter(Boolean);
  return scoped(id, letter, ...meaning);
}

// Plotly's layout for one axis, with the range of the stored `zoom` if there is one.
function axisLayout({ scope, convertZoom, title, ...settings }, zoom) {
  const layout = {
    gridcolor: "#eceef1",
    zeroline: false,
    automargin: true,
    exponentformat: "SI",
    ...settings,
    title: { text: asText(title ?? ""), standoff: 6 },
  };
  if (zoom) {
    layout.autorange = false;
    layout.range = convertZoom ? convertZoom(zoom) : zoom.slice(0, 2);
  }
  return layout;
}

function legendItem(trace) {
  const { color } = trace.line ?? trace.marker;
  return { text: trace.meta, legendgroup: trace.legendgroup, color, dash: trace.line?.dash };
}

function drawLegend(node, items) {
  if (!node.nextElementSibling?.matches(".legend")) node.after(element("div", { class: "legend" }));
  fill(node.nextElementSibling, ...items.map(legendElement));
}

// An item that stands for traces is a button that hides and shows them.
function legendElement(item) {
  const { text, legendgroup } = item;
  if (!legendgroup) return element("span", {}, text);
  const attributes = {
    type: "button",
    "data-key": legendgroup,
    "data-mute": legendgroup,
    "aria-pressed": String(!state.muted.includes(legendgroup)),
  };
  const sample = svgElement("svg", { width: 40, height: 8 }, stroke(item, 0, 4));
  return element("button", attributes, sample, text);
}

// A short sample of a line, for a legend.
function stroke({ color, dash }, x, y) {
  const pattern = dash?.includes("px") ? dash : "none";
  return svgElement("path", {
    d: `M${x} ${y}h40`,
    stroke: color,
    "stroke-width": 3,
    "stroke-dasharray": pattern,
  });
}

function noteOf(node) {
  return node.parentNode.querySelector(".note");
}

// A chart's width changes with the window, and when a neighbour comes or goes.
const resizer = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const width = target.clientWidth;
    if (width && target.layout && width !== target.layout.width) Plotly.relayout(target, { width });
  }
});

// Make a new chart follow its width, and store its zoom whenever that changes.
function listenTo(node) {
  resizer.observe(node);
  // Plotly would take a swipe for a zoom, and the page wouldn't scroll. A tap still shows values.
  node.addEventListener("touchstart", (event) => event.stopPropagation(), {
    capture: true,
    passive: true,
  });
  node.on("plotly_relayout", (changes) => rememberZoom(node, changes));
}

// Store in the state each axis's zoom that Plotly reports in `changes`.
function rememberZoom(node, changes) {
  const zoom = { ...state.zoom };
  const changed = Object.keys(changes);
  for (const [axis, key] of Object.entries(node.zoomKeys)) {
    if (changes[`${axis}.autorange`]) {
      delete zoom[key];
    } else if (changed.some((name) => name.startsWith(`${axis}.range`))) {
      zoom[key] = node.layout[axis].range.map((end) => Number(end.toPrecision(7)));
      if (axis === "xaxis" && node.countsTime) zoom[key].push(state.x);
    }
  }
  // When a zoom is undone, Plotly shows all of the data. Drawing again restores our own range.
  if (changed.some((name) => name.endsWith(".autorange"))) choose({ zoom });
  else remember({ zoom });
}

// Give a grid one figure for each key, and return the node of each figure's chart.
function chartsIn(grid, keys) {
  const figures = new Map();
  for (const figure of [...grid.children]) {
    if (keys.includes(figure.dataset.key)) {
      figures.set(figure.dataset.key, figure);
    } else {
      resizer.unobserve(figure.firstChild);
      Plotly.purge(figure.firstChild);
      figure.remove();
    }
  }
  const charts = [];
  for (const [i, key] of keys.entries()) {
    const figure = figures.get(key) ?? newFigure(key);
    if (grid.children[i] !== figure) grid.insertBefore(figure, grid.children[i] ?? null);
    charts.push(figure.firstChild);
  }
  return charts;
}

function newFigure(key) {
  const chart = element("div", { class: "chart" });
  const note = element("p", { class: "note", hidden: true });
  return element("figure", { "data-key": key }, chart, note);
}

// Escape a name for a label, in which Plotly would read tags, templates and formulas.
function asText(text) {
  return String(text).replace(/[&<>%$]/g, (mark) => `&#${mark.charCodeAt(0)};`);
}

function linesAsText(lines) {
  return lines.map(asText).join("<br>");
}

// The fields that name a trace. `meta` keeps the name unescaped, for the legend.
function named(name) {
  return { name: asText(name), meta: name };
}

// The fields that tie a trace to one item of the legend, so that a click on the item hides it.
function legendGroup(...key) {
  const legendgroup = scoped(...key);
  return { legendgroup, visible: state.muted.includes(legendgroup) ? "legendonly" : true };
}

// A trace of one line. A single point is drawn as a dot.
function lineTrace(x, y, style, more = {}) {
  const mode = y.filter(Number.isFinite).length > 1 ? "lines" : "markers";
  return { type: "scatter", mode, x, y, line: style, marker: { color: style.color }, ...more };
}

// A shaded interval. Its outline runs forwards along `low`, and back along `high`.
function bandTrace(x, low, high, color, more) {
  const forwards = [...x.keys()].filter((i) => Number.isFinite(low[i]));
  const backwards = forwards.toReversed();
  return {
    type: "scatter",
    mode: "none",
    fill: "toself",
    fillcolor: `${color}2e`, // the last two digits are the opacity
    showlegend: false,
    hoverinfo: "skip",
    x: [...forwards, ...backwards].map((i) => x[i]),
    y: [...forwards.map((i) => low[i]), ...backwards.map((i) => high[i])],
    ...more,
  };
}

// Many lines, each {x, y, text}, as one trace. Plotly draws that far faster than a trace for each.
function manyLinesTrace(lines, style, opacity) {
  const x = [];
  const y = [];
  const text = [];
  for (const line of lines) {
    // A null ends a line.
    x.push(...line.x, null);
    y.push(...line.y, null);
    text.push(...line.x.map(() => line.text), null);
  }
  return {
    type: "scatter",
    mode: "lines",
    line: { width: 1, ...style },
    opacity,
    showlegend: false,
    x,
    y,
    text,
    hovertemplate: "%{y:.4~g}<extra>%{text}</extra>",
  };
}

// Plotly's error bars for these intervals. A value without an interval gets a bar of no length.
function errorBars(values, lows, highs) {
  return {
    array: values.map((value, i) => (highs[i] ?? value) - value),
    arrayminus: values.map((value, i) => value - (lows[i] ?? value)),
    width: 0,
  };
}

// A trace of a heat map. `z` and `text` are lists of rows. `scale` has Plotly's settings for the
// colours.
function heatMapTrace(z, x, y, text, scale) {
  return {
    type: "heatmap",
    z,
    x,
    y,
    text,
    texttemplate: "%{text}",
    xgap: 2,
    ygap: 2,
    hoverinfo: "text",
    hoverongaps: false,
    showscale: false,
    ...scale,
  };
}

// The text as lines of at most so many characters. It is broken at commas where that is enough,
// so that a setting stays with its value.
function wrapped(text, mostCharacters) {
  const width = Math.max(Math.floor(mostCharacters), 10);
  const shortWord = new RegExp(`\\S{1,${width}}`, "gu");
  const afterComma = /(?<=,) /;
  const pieces = text
    .split(afterComma)
    .flatMap((part) => (part.length > width ? part.match(shortWord) : [part]));
  const lines = [];
  for (const piece of pieces.filter(Boolean)) {
    const fits = lines.length > 0 && lines.at(-1).length + piece.length < width;
    if (fits) lines[lines.length - 1] += ` ${piece}`;
    else lines.push(piece);
  }
  return lines;
}

// An axis that has the names at 0, 1, 2 and so on.
function namedAxis(names, more = {}) {
  const ticktext = names.map((name) => linesAsText(wrapped(name, 14)));
  return { showgrid: false, tickvals: [...names.keys()], ticktext, ...more };
}

// Options for a chart with a row for each name, the first at the top. It also sets the chart's
// height. A name stands above its row, where it has the whole width. `room` is the number of
// pixels that a row needs for its data.
function namedRows(node, names, { room, scope }) {
  const characters = (Math.min(node.clientWidth, PICTURE.width) - 30) / 7;
  const linesByRow = names.map((name) => wrapped(name, characters));
  const mostLines = Math.max(...linesByRow.map((lines) => lines.length));
  const rowHeight = room + 16 * mostLines;
  node.style.height = `${90 + rowHeight * names.length}px`;

  const annotations = linesByRow.map((lines, y) => ({
    text: linesAsText(lines),
    y,
    yshift: room / 2 - 6,
    yanchor: "bottom",
    x: 0,
    xref: "paper",
    xanchor: "left",
    align: "left",
    showarrow: false,
  }));
  const below = room / 2 / rowHeight; // the share of a row that lies below its data's middle
  return {
    annotations,
    margin: { l: 12, r: 16, t: 32, b: 40 },
    y: { visible: false, range: [names.length - 1 + below, below - 1], scope },
  };
}

// An axis for these values. It is logarithmic if they are positive and far apart.
function numberAxis(values) {
  const [low, high] = extent(values);
  const isLogarithmic = low > 0 && high > 8 * low;
  if (!isLogarithmic) return { type: "linear", tickformat: "~g" };
  // "D2" puts ticks at 2 and 5 too, which a range of few powers of ten needs.
  return { type: "log", tickformat: "~g", dtick: high > 100 * low ? undefined : "D2" };
}
