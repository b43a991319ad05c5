// A table's or a chart's numbers and picture, as files whose names say what they hold.

const SVG = "http://www.w3.org/2000/svg";
const PICTURE = { font: "Arial, Helvetica, sans-serif", size: 12, line: 18, margin: 12, width: 760 };

// `node` is a chart or a table, in a figure. `csv` and `latex` give its files' text, as it stands then.
function offerFiles(node, { subject, caption, csv, latex }) {
  const where = state.across ? [] : [envName(), view.page.runs.length === 1 ? view.page.runs[0].name : ""];
  const slug = (text) => text.replace(/[^\p{L}\p{N}_-]+/gu, "-").replace(/^-|-$/g, "");
  const name = [...where, subject].map((part) => [...slug(part)].slice(0, 60).join("")).filter(Boolean).join("_");
  const picture = node.matches(".chart") ? chartPicture : tablePicture;
  const figure = node.closest("figure");
  figure.files = {
    CSV: () => download(`${name}.csv`, view.content.files.mark + csv()),
    SVG: async () => download(`${name}.svg`, captioned(await picture(node), caption)),
    ...(latex && { LaTeX: () => download(`${name}.tex`, latex()) }),
  };
  const bar = figure.querySelector(".save") ?? figure.appendChild(element("div", { class: "save" }));
  fill(bar, ...saveButtons(subject, Object.keys(figure.files)));
}

function saveButtons(subject, kinds) {
  return ["Save", ...kinds.map((kind) => element("button", { type: "button", "data-save": kind, "aria-label": words("save", { subject, kind }) }, kind))];
}

// A file that Python has written line by line. `keep` gives a row's text, or false to leave it out.
function fileOf({ rows, between }, keep) {
  return rows.map((text, line) => (between[line] ?? "") + (keep(text, line) || "")).join("") + (between[rows.length] ?? "");
}

// A chart's points as a line of a file. They are float32, whose further digits mean nothing.
function numbersLine(numbers) {
  return `${numbers.map((value) => (Number.isFinite(value) ? Number(value.toPrecision(8)) : "")).join()}\r\n`;
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// At one size on any screen, with the same zoom, and with a legend of what is drawn.
async function chartPicture(node) {
  const layout = { ...node.layout, font: { ...node.layout.font, family: PICTURE.font } };
  const data = node.data.filter((trace) => trace.visible !== "legendonly");
  const size = { width: PICTURE.width, height: Math.max(node.clientHeight, 360) };
  const text = await Plotly.toImage({ data, layout }, { format: "svg", imageDataOnly: true, ...size });
  const svg = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
  let y = size.height;
  for (const { text, legendgroup, ...style } of node.legend.filter((each) => !state.muted.includes(each.legendgroup))) {
    const x = PICTURE.margin + (legendgroup ? 48 : 0);
    if (legendgroup) svg.append(stroke(style, PICTURE.margin, y + PICTURE.line - 4));
    for (const line of fitted(text, size.width - x - PICTURE.margin)) svg.append(svgText(line, x, (y += PICTURE.line)));
  }
  svg.setAttribute("height", y + 6);
  return svg;
}

function tablePicture(node) {
  const textOf = (cell) => (cell.querySelector("b") ?? cell).textContent;
  const rows = [...node.querySelectorAll("tr")].map((row) => ({
    cells: [...row.cells].map(textOf), weight: row.querySelector("td") ? "normal" : "bold",
  }));
  const widthOf = (column) => extent(rows.map(({ cells }) => textWidth(cells[column] ?? "", "bold")))[1] + 20;
  const svg = svgElement("svg", { height: (rows.length + 1) * PICTURE.line });
  let x = PICTURE.margin;
  for (let column = 0; rows.some(({ cells }) => column < cells.length); x += widthOf(column++)) {
    rows.forEach(({ cells, weight }, i) => svg.append(svgText(cells[column] ?? "", x, (i + 1.5) * PICTURE.line, weight)));
  }
  svg.setAttribute("width", Math.ceil(Math.max(x, 480)));
  return svg;
}

function fitted(text, width) {
  const lines = [];
  for (const word of text.split(/\s+/)) {
    if (lines.length && textWidth(`${lines.at(-1)} ${word}`) < width) lines[lines.length - 1] += ` ${word}`;
    else lines.push(word);
  }
  return lines;
}

function captioned(svg, caption) {
  const [width, top] = ["width", "height"].map((name) => Number(svg.getAttribute(name)));
  const lines = fitted(caption, width - 2 * PICTURE.margin);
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
