// A table's or a chart's numbers and picture, as files whose names say what they hold.

const SVG = "http://www.w3.org/2000/svg";
const PICTURE = {
  font: "Arial, Helvetica, sans-serif",
  size: 12,
  line: 18,
  margin: 12,
  width: 760,
};
const ruler = new OffscreenCanvas(1, 1).getContext("2d"); // it only measures texts

// Put the buttons that save files below `node`, which is a chart or a table in a figure.
// `csv` and `latex` are functions that give a file's text when a button is pressed.
function offerFiles(node, { subject, caption, csv, latex }) {
  const name = fileName(subject);
  const picture = node.matches(".chart") ? chartPicture : tablePicture;
  const figure = node.closest("figure");
  figure.files = {
    CSV: () => download(`${name}.csv`, view.content.files.mark + csv()),
    SVG: async () => download(`${name}.svg`, captioned(await picture(node), caption)),
  };
  if (latex) figure.files.LaTeX = () => download(`${name}.tex`, latex());

  if (!figure.querySelector(".save")) figure.append(element("div", { class: "save" }));
  fill(figure.querySelector(".save"), ...saveButtons(subject, Object.keys(figure.files)));
}

function fileName(subject) {
  const parts = [];
  if (!state.across) {
    parts.push(envName());
    if (view.page.runs.length === 1) parts.push(view.page.runs[0].name);
  }
  parts.push(subject);
  return parts.map(slug).filter(Boolean).join("_");
}

// The text as part of a file's name: at most 60 letters, digits, underscores and hyphens.
function slug(text) {
  const hyphenated = text.replace(/[^\p{L}\p{N}_-]+/gu, "-").replace(/^-|-$/g, "");
  const characters = [...hyphenated];
  return characters.slice(0, 60).join("");
}

function saveButtons(subject, kinds) {
  const buttons = kinds.map((kind) => {
    const label = words("save", { subject, kind });
    return element("button", { type: "button", "data-save": kind, "aria-label": label }, kind);
  });
  return ["Save", ...buttons];
}

// Join a file that Python has written as `rows`, and the texts `between` them, such as a header.
// `isShown` says by its index whether a row is kept.
function fileOf({ rows, between }, isShown) {
  let text = "";
  for (const [line, row] of rows.entries()) {
    text += between[line] ?? "";
    if (isShown(line)) text += row;
  }
  return text + (between[rows.length] ?? "");
}

// A chart's numbers as a line of a CSV file. They are float32, so further digits mean nothing.
function numbersLine(numbers) {
  const cells = numbers.map((value) =>
    Number.isFinite(value) ? Number(value.toPrecision(8)) : "",
  );
  return `${cells.join(",")}\r\n`;
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// A chart as SVG, with its zoom and a legend of what is drawn. Its size is the same on any screen.
async function chartPicture(node) {
  const layout = { ...node.layout, font: { ...node.layout.font, family: PICTURE.font } };
  const data = node.data.filter((trace) => trace.visible !== "legendonly");
  const size = { width: PICTURE.width, height: Math.max(node.clientHeight, 360) };
  const source = await Plotly.toImage(
    { data, layout },
    { format: "svg", imageDataOnly: true, ...size },
  );
  const svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;

  let y = size.height;
  for (const item of node.legend) {
    if (state.muted.includes(item.legendgroup)) continue;
    let x = PICTURE.margin;
    if (item.legendgroup) {
      svg.append(stroke(item, x, y + PICTURE.line - 4));
      x += 48;
    }
    for (const text of wrappedToWidth(item.text, size.width - x - PICTURE.margin)) {
      y += PICTURE.line;
      svg.append(svgText(text, x, y));
    }
  }
  svg.setAttribute("height", y + 6);
  return svg;
}

function tablePicture(node) {
  const rows = [...node.querySelectorAll("tr")];
  const [, numColumns] = extent(rows.map((row) => row.cells.length));
  const svg = svgElement("svg", { height: (rows.length + 1) * PICTURE.line });
  let x = PICTURE.margin;
  for (let column = 0; column < numColumns; column++) {
    let widest = 0;
    for (const [i, row] of rows.entries()) {
      const text = cellText(row.cells[column]);
      const weight = row.querySelector("td") ? "normal" : "bold";
      svg.append(svgText(text, x, (i + 1.5) * PICTURE.line, weight));
      widest = Math.max(widest, textWidth(text, "bold"));
    }
    x += widest + 20;
  }
  svg.setAttribute("width", Math.ceil(Math.max(x, 480)));
  return svg;
}

// A table cell's text. Of a score's cell it is only the bold score, since the rest is for narrow
// screens.
function cellText(cell) {
  if (!cell) return "";
  return (cell.querySelector("b") ?? cell).textContent;
}

// The text as lines that are narrower than `width` pixels.
function wrappedToWidth(text, width) {
  const lines = [];
  for (const word of text.split(/\s+/)) {
    const fits = lines.length > 0 && textWidth(`${lines.at(-1)} ${word}`) < width;
    if (fits) lines[lines.length - 1] += ` ${word}`;
    else lines.push(word);
  }
  return lines;
}

// The text of an SVG file, which has the picture on white with its caption below.
function captioned(svg, caption) {
  const width = Number(svg.getAttribute("width"));
  const pictureHeight = Number(svg.getAttribute("height"));
  const lines = wrappedToWidth(caption, width - 2 * PICTURE.margin);
  const height = pictureHeight + lines.length * PICTURE.line + PICTURE.margin;
  svg.prepend(
    svgElement("title", {}, caption),
    svgElement("rect", { width, height, fill: "white" }),
  );
  for (const [i, text] of lines.entries()) {
    svg.append(svgText(text, PICTURE.margin, pictureHeight + (i + 1) * PICTURE.line));
  }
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
  const font = { "font-family": PICTURE.font, "font-size": PICTURE.size, "font-weight": weight };
  return svgElement("text", { x, y, ...font }, text);
}

function textWidth(text, weight = "normal") {
  ruler.font = `${weight} ${PICTURE.size}px ${PICTURE.font}`;
  return ruler.measureText(text).width;
}
