// A table's or a chart's numbers and picture, as files whose names say what they hold.

const SVG = "http://www.w3.org/2000/svg";
const PICTURE = { font: "Arial, Helvetica, sans-serif", size: 12, line: 18, margin: 12 };

// `node` is a chart or a table, in a figure. `csv` is its text, or a function that gives its rows.
function offerFiles(node, { subject, caption, csv, latex }) {
  const where = state.across ? [] : [envName(), view.page.runs.length === 1 ? view.page.runs[0].name : ""];
  const slug = (text) => text.replace(/[^\p{L}\p{N}_-]+/gu, "-").replace(/^-|-$/g, "");
  const name = [...where, subject].map((part) => [...slug(part)].slice(0, 60).join("")).filter(Boolean).join("_");
  const picture = node instanceof HTMLTableElement ? tablePicture : chartPicture;
  const figure = node.closest("figure");
  figure.files = {
    // By its first character Excel knows the file for UTF-8.
    CSV: () => download(`${name}.csv`, `\ufeff${typeof csv === "string" ? csv : asCsv(csv())}`),
    SVG: async () => download(`${name}.svg`, captioned(await picture(node), caption)),
    ...(latex && { LaTeX: () => download(`${name}.tex`, latex) }),
  };
  const bar = figure.querySelector(".save") ?? figure.appendChild(element("div", { class: "save" }));
  fill(bar, "Save", ...Object.keys(figure.files).map((kind) =>
    element("button", { type: "button", "data-save": kind, "aria-label": `Save ${subject} as ${kind}` }, kind)));
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function asCsv(rows) {
  const cell = (value) => {
    // Curves are float32, whose further digits mean nothing.
    if (typeof value !== "string") return Number.isFinite(value) ? Number(value.toPrecision(7)) : "";
    const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value; // or a spreadsheet would run it
    return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  };
  return rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("");
}

// At one size on any screen, and with the legend that the page shows elsewhere.
async function chartPicture(node) {
  const names = node.data.filter((trace) => trace.name && trace.visible !== "legendonly").length;
  const layout = { ...node.layout, showlegend: names > 1, font: { ...node.layout.font, family: PICTURE.font } };
  layout.legend = { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom", traceorder: "normal" };
  const data = node.data.filter((trace) => trace.visible !== "legendonly");
  const size = { width: 760, height: Math.max(node.clientHeight, 400) + 10 * names };
  const text = await Plotly.toImage({ data, layout }, { format: "svg", imageDataOnly: true, ...size });
  return new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
}

function tablePicture(table) {
  const rows = [...table.rows].map((row) => [...row.querySelectorAll(":scope > :not(.narrow)")].map((cell) => cell.textContent));
  const svg = document.createElementNS(SVG, "svg");
  let x = PICTURE.margin;
  rows[0].forEach((_, column) => {
    rows.forEach((row, i) => svg.append(svgText(row[column], x, (i + 1.5) * PICTURE.line, i ? "normal" : "bold")));
    x += extent(rows.map((row) => textWidth(row[column], "bold")))[1] + 20;
  });
  svg.setAttribute("width", Math.ceil(Math.max(x, 480)));
  svg.setAttribute("height", (rows.length + 1) * PICTURE.line);
  return svg;
}

function captioned(svg, caption) {
  const [width, top] = ["width", "height"].map((name) => Number(svg.getAttribute(name))), lines = [];
  for (const word of caption.split(/\s+/)) {
    const longer = `${lines.at(-1)} ${word}`;
    if (lines.length && textWidth(longer) < width - 2 * PICTURE.margin) lines[lines.length - 1] = longer;
    else lines.push(word);
  }
  const height = top + lines.length * PICTURE.line + PICTURE.margin;
  svg.prepend(svgElement("title", {}, caption), svgElement("rect", { width, height, fill: "white" }));
  svg.append(...lines.map((line, i) => svgText(line, PICTURE.margin, top + (i + 1) * PICTURE.line)));
  svg.setAttribute("height", height);
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  return new XMLSerializer().serializeToString(svg);
}

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function svgText(text, x, y, weight = "normal") {
  return svgElement("text", { x, y, "font-family": PICTURE.font, "font-size": PICTURE.size, "font-weight": weight }, text);
}

const ruler = new OffscreenCanvas(1, 1).getContext("2d");

function textWidth(text, weight = "normal") {
  ruler.font = `${weight} ${PICTURE.size}px ${PICTURE.font}`;
  return ruler.measureText(text).width;
}
