// Plotly traces and layouts. Zooms come from the state, and go back to it.

const GREY = "#8c959f", RED = "#cf222e";
const PLOT_CONFIG = {
  displaylogo: false,
  showTips: false,
  doubleClick: "autosize",
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d"]],
};

// `id` names the chart in the state, and `files` is what `offerFiles` takes. An axis may have a
// `scope`, for whatever else gives its numbers their meaning, or a `clock` if it counts time.
// The legend is the page's own, since Plotly's can't wrap a name. It shows the named traces, or `key`.
function plot(node, traces, { id, files, x = {}, y = {}, title, hasLegend, key, ...layout }) {
  const zoomKey = (letter, own) => scoped(id, letter, ...(own.clock ? [] : [own.scope ?? own.title, own.type].filter(Boolean)));
  node.zoomKeys = { xaxis: zoomKey("x", x), yaxis: zoomKey("y", y) };
  node.clock = x.clock;
  const axis = ({ scope, clock, ...own }, zoom) => ({
    gridcolor: "#eceef1", zeroline: false, automargin: true, exponentformat: "SI", ...own,
    title: { text: asText(own.title ?? ""), standoff: 6 },
    ...(zoom && { autorange: false, range: clock ? clock(zoom) : zoom.slice(0, 2) }),
  });
  const isNew = !node.layout, titleLines = wrapped(title || "", node.clientWidth / 8);
  const done = Plotly.react(node, traces, {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1f2328" },
    margin: { l: 52, r: 12, t: 16 + 16 * titleLines.length, b: 40 },
    title: { text: titleLines.map(asText).join("<br>"), x: 0, xref: "paper", font: { size: 13 } },
    xaxis: axis(x, state.zoom[node.zoomKeys.xaxis]), yaxis: axis(y, state.zoom[node.zoomKeys.yaxis]),
    width: node.clientWidth, height: node.clientHeight, dragmode: node.layout?.dragmode ?? "zoom",
    showlegend: false, hoverlabel: { namelength: -1 }, ...layout,
  }, PLOT_CONFIG);
  if (isNew) listenTo(node);
  node.legend = key ?? traces.filter((trace) => trace.name).map(({ meta, legendgroup, line, marker }) =>
    ({ text: meta, legendgroup, color: (line ?? marker).color, dash: line?.dash }));
  drawLegend(node, hasLegend || key ? node.legend : []);
  offerFiles(node, files);
  return done;
}

function drawLegend(node, entries) {
  if (!node.nextElementSibling?.matches(".legend")) node.after(element("div", { class: "legend" }));
  fill(node.nextElementSibling, ...entries.map(({ text, legendgroup, ...style }) => {
    if (!legendgroup) return element("span", {}, text);
    const attributes = { type: "button", "data-key": legendgroup, "data-mute": legendgroup, "aria-pressed": String(!state.muted.includes(legendgroup)) };
    return element("button", attributes, svgElement("svg", { width: 40, height: 8 }, stroke(style, 0, 4)), text);
  }));
}

function stroke({ color, dash }, x, y) {
  const pattern = dash?.includes("px") ? dash : "none";
  return svgElement("path", { d: `M${x} ${y}h40`, stroke: color, "stroke-width": 3, "stroke-dasharray": pattern });
}

function noteOf(node) {
  return node.parentNode.querySelector(".note");
}

// A chart's room changes with the window, and when a neighbour comes or goes.
const resizer = new ResizeObserver((entries) => entries.forEach(({ target }) => {
  const { clientWidth: width, layout } = target;
  if (width && layout && width !== layout.width) Plotly.relayout(target, { width });
}));

function listenTo(node) {
  resizer.observe(node);
  // Plotly would take a swipe for a zoom, and the page wouldn't scroll. A tap still shows values.
  node.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  node.on("plotly_relayout", (changes) => {
    const zoom = { ...state.zoom }, names = Object.keys(changes);
    for (const [axis, key] of Object.entries(node.zoomKeys)) {
      if (changes[`${axis}.autorange`]) delete zoom[key];
      else if (names.some((name) => name.startsWith(`${axis}.range`))) {
        const ends = node.layout[axis].range.map((end) => Number(end.toPrecision(7)));
        zoom[key] = axis === "xaxis" && node.clock ? [...ends, state.x] : ends;
      }
    }
    // Going back, a chart gets its own range again, and not all that Plotly can find.
    (names.some((name) => name.endsWith(".autorange")) ? choose : remember)({ zoom });
  });
}

// The charts of a grid, by key, each in a figure with a note.
function chartsIn(grid, keys) {
  const old = new Map([...grid.children].map((figure) => [figure.dataset.key, figure]));
  for (const [key, figure] of old) {
    if (keys.includes(key)) continue;
    resizer.unobserve(figure.firstChild);
    Plotly.purge(figure.firstChild);
    figure.remove();
  }
  return keys.map((key, i) => {
    const parts = [element("div", { class: "chart" }), element("p", { class: "note", hidden: true })];
    const figure = old.get(key) ?? element("figure", { "data-key": key }, ...parts);
    if (grid.children[i] !== figure) grid.insertBefore(figure, grid.children[i] ?? null);
    return figure.firstChild;
  });
}

// Plotly reads tags, templates and formulas in its labels, and users' names must stay text.
function asText(text) {
  return String(text).replace(/[&<>%$]/g, (mark) => `&#${mark.charCodeAt(0)};`);
}

function named(name) {
  return { name: asText(name), meta: name };
}

// What the traces behind one entry of a legend share.
function entry(...key) {
  const legendgroup = scoped(...key);
  return { legendgroup, visible: state.muted.includes(legendgroup) ? "legendonly" : true };
}

function line(x, y, style, more = {}) {
  const mode = y.filter(Number.isFinite).length > 1 ? "lines" : "markers";
  return { type: "scatter", mode, x, y, line: style, marker: { color: style.color }, ...more };
}

function band(x, low, high, color, more) {
  const known = [...x.keys()].filter((i) => Number.isFinite(low[i])), back = known.toReversed();
  return {
    type: "scatter", mode: "none", fill: "toself", fillcolor: `${color}2e`, showlegend: false, hoverinfo: "skip",
    x: [...known, ...back].map((i) => x[i]), y: [...known.map((i) => low[i]), ...back.map((i) => high[i])], ...more,
  };
}

// Many lines as one trace, which Plotly draws far faster than a trace for each.
function bundle(lines, style, opacity) {
  const joined = (part) => lines.flatMap((each) => [...part(each), null]);
  return {
    type: "scatter", mode: "lines", line: { width: 1, ...style }, opacity, showlegend: false,
    x: joined((each) => each.x), y: joined((each) => each.y),
    text: joined((each) => each.x.map(() => each.text)),
    hovertemplate: "%{y:.4~g}<extra>%{text}</extra>",
  };
}

function errorBars(values, lows, highs) {
  return {
    array: values.map((value, i) => (highs[i] ?? value) - value), width: 0,
    arrayminus: values.map((value, i) => value - (lows[i] ?? value)),
  };
}

function heatMap(z, x, y, text, scale) {
  return {
    type: "heatmap", z, x, y, text, texttemplate: "%{text}", xgap: 2, ygap: 2,
    hoverinfo: "text", hoverongaps: false, showscale: false, ...scale,
  };
}

// Lines of at most so many characters. A setting stays with its value where it can.
function wrapped(text, most) {
  const width = Math.max(Math.floor(most), 10), lines = [];
  const words = text.split(/(?<=,) /).flatMap((part) => (part.length > width ? part.match(new RegExp(`\\S{1,${width}}`, "gu")) : [part]));
  for (const word of words.filter(Boolean)) {
    if (lines.length && lines.at(-1).length + word.length < width) lines[lines.length - 1] += ` ${word}`;
    else lines.push(word);
  }
  return lines;
}

function namedAxis(names, more = {}) {
  const ticktext = names.map((name) => wrapped(name, 14).map(asText).join("<br>"));
  return { showgrid: false, tickvals: [...names.keys()], ticktext, ...more };
}

// A layout with a row for each name, the first at the top. A name stands above its row, where it has the whole width.
function namedRows(node, names, { room, scope }) {
  const lines = names.map((name) => wrapped(name, (Math.min(node.clientWidth, PICTURE.width) - 30) / 7));
  const height = room + 16 * Math.max(...lines.map((own) => own.length));
  node.style.height = `${90 + height * names.length}px`;
  const annotations = lines.map((own, y) => ({
    text: own.map(asText).join("<br>"), y, yshift: room / 2 - 6, yanchor: "bottom", x: 0, xref: "paper", xanchor: "left", align: "left", showarrow: false,
  }));
  const below = room / 2 / height;
  return { annotations, margin: { l: 12, r: 16, t: 32, b: 40 }, y: { visible: false, range: [names.length - 1 + below, below - 1], scope } };
}

// Logarithmic where the values are positive and far apart.
function numberAxis(values) {
  const [low, high] = extent(values);
  if (!(low > 0 && high > 8 * low)) return { type: "linear", tickformat: "~g" };
  return { type: "log", tickformat: "~g", dtick: high > 100 * low ? undefined : "D2" };
}
