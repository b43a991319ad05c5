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
function plot(node, traces, { id, files, x = {}, y = {}, title, ...layout }) {
  const zoomKey = (letter, own) => scoped(id, letter, ...(own.clock ? [] : [own.scope ?? own.title, own.type].filter(Boolean)));
  node.zoomKeys = { xaxis: zoomKey("x", x), yaxis: zoomKey("y", y) };
  node.clock = x.clock;
  const axis = ({ scope, clock, ...own }, zoom) => ({
    gridcolor: "#eceef1", zeroline: false, automargin: true, exponentformat: "SI", ...own,
    title: { text: asText(own.title ?? ""), standoff: 6 },
    ...(zoom && { autorange: false, range: clock ? clock(zoom) : zoom.slice(0, 2) }),
  });
  const isNew = !node.layout;
  const done = Plotly.react(node, traces, {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1f2328" },
    margin: { l: 52, r: 12, t: title ? 32 : 24, b: 40 },
    title: { text: asText(title ?? ""), x: 0, xref: "paper", font: { size: 13 } },
    xaxis: axis(x, state.zoom[node.zoomKeys.xaxis]), yaxis: axis(y, state.zoom[node.zoomKeys.yaxis]),
    width: node.clientWidth, height: node.clientHeight, dragmode: node.layout?.dragmode ?? "zoom",
    legend: { orientation: "h", y: 0, yref: "container", yanchor: "bottom", traceorder: "normal", itemdoubleclick: false },
    showlegend: false, hoverlabel: { namelength: -1 }, ...layout,
  }, PLOT_CONFIG);
  if (isNew) listenTo(node);
  offerFiles(node, files);
  return done;
}

// A chart's room changes with the window, and when a neighbour comes or goes.
const resizer = new ResizeObserver((entries) => entries.forEach(({ target }) => {
  const { clientWidth: width, layout } = target;
  if (width && layout && width !== layout.width) Plotly.relayout(target, { width });
}));

function listenTo(node) {
  resizer.observe(node);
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
  node.on("plotly_legendclick", ({ curveNumber }) => {
    choose({ muted: toggled(state.muted, node.data[curveNumber].legendgroup) });
    return false;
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

// A name is text or its lines. A long one is broken after a comma, and then cut short.
function namedAxis(names, more = {}) {
  const most = innerWidth < 700 ? 20 : 44;
  const short = (part) => asText(part.length > most ? `${part.slice(0, most - 1)}…` : part);
  const lines = (name) => (name.length > most ? name.split(/(?<=,) (.*)/s, 2) : [name]);
  const ticktext = names.map((name) => (Array.isArray(name) ? name : lines(name)).map(short).join("<br>"));
  return { showgrid: false, tickvals: [...names.keys()], ticktext, ...more };
}

// Logarithmic where the values are positive and far apart.
function numberAxis(values) {
  const [low, high] = extent(values);
  if (!(low > 0 && high > 8 * low)) return { type: "linear", tickformat: "~g" };
  return { type: "log", tickformat: "~g", dtick: high > 100 * low ? undefined : "D2" };
}
