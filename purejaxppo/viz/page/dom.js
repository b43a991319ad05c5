// Changing the document no more than it has to, so that focus and selection outlive new results.

const $ = (selector) => document.querySelector(selector);

// Make an HTML element. An attribute that is false is left out. `data-key` names an element among
// its siblings.
function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children);
  return node;
}

// Give `parent` these children, which are elements or texts. It reuses the nodes that it has.
function fill(parent, ...children) {
  const focused = document.activeElement;
  const selection = getSelection();
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;

  const holder = element("div", {}, ...children); // this turns the texts into nodes
  patchChildren(parent, [...holder.childNodes]);

  // A row that moves in the ranking loses the focus and the selection, as does a changed number.
  if (parent.contains(focused) && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
  if (isCollapsed || !anchorNode.isConnected || !focusNode.isConnected) return;
  if (parent.contains(anchorNode) || parent.contains(focusNode)) {
    const start = Math.min(anchorOffset, lengthOf(anchorNode));
    const end = Math.min(focusOffset, lengthOf(focusNode));
    selection.setBaseAndExtent(anchorNode, start, focusNode, end);
  }
}

// The number of characters in a text, or of children in an element.
function lengthOf(node) {
  return node.length ?? node.childNodes.length;
}

// A key by which an old node is matched with a new one: its tag, and its `data-key` or position.
function identityOf(node, position) {
  const key = node.dataset?.key ?? `at ${position}`;
  return `${node.nodeName} ${key}`;
}

// Make the children of `parent` look like the `wanted` nodes, reusing the old nodes that match.
function patchChildren(parent, wanted) {
  const unused = new Map();
  for (const [position, node] of parent.childNodes.entries()) {
    unused.set(identityOf(node, position), node);
  }
  const nodes = [];
  for (const [position, fresh] of wanted.entries()) {
    const identity = identityOf(fresh, position);
    const old = unused.get(identity);
    unused.delete(identity);
    if (old) patch(old, fresh);
    nodes.push(old ?? fresh);
  }

  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) {
    if (!kept.has(node)) node.remove();
  }
  // Only the nodes that are out of order are moved.
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// Make `node` look like `fresh`.
function patch(node, fresh) {
  if (node instanceof Text) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    // Notes that the viewer has opened stay open.
    if (!fresh.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  if (node instanceof HTMLInputElement) node.checked = fresh.checked;
  patchChildren(node, [...fresh.childNodes]);
}

// Put sentences, or lists of them, into a paragraph. Without any, the paragraph is hidden.
function say(node, ...sentences) {
  const text = sentences.flat().filter(Boolean).join(" ");
  node.hidden = !text;
  fill(node, text);
}

// Fill the list `name` with options, each [value, text] or [value], and return the chosen value.
// That is the state's choice if it is offered, and otherwise the first.
function fillSelect(name, options) {
  const select = $(`select[name=${name}]`);
  const values = options.map(([value]) => value);
  const chosen = values.includes(state[name]) ? state[name] : values[0];
  const nodes = options.map(([value, text]) =>
    element("option", { value, "data-key": value }, text ?? value),
  );
  fill(select, ...nodes);
  if (select.value !== chosen) select.value = chosen;
  return chosen;
}

// Fill a table with a header and the `rows`. A column has a `head`, a function `cell` from a row to
// its content, and perhaps a `className`.
function fillTable(table, columns, rows, keyOf) {
  const heads = columns.map((column) => tableCell("th", column, column.head));
  const nodes = [element("tr", {}, ...heads)];
  for (const row of rows) {
    const cells = columns.map((column) => tableCell("td", column, column.cell(row)));
    nodes.push(element("tr", { "data-key": `row ${keyOf(row)}` }, ...cells));
  }
  fill(table, ...nodes);
}

function tableCell(tag, column, content) {
  return element(tag, { "data-key": column.head, class: column.className ?? false }, content);
}

// Show some lines, given by their indices, of a table that Python has written out.
function fillSheet(table, { heads, cells }, lines) {
  const columns = heads.map((head, i) => ({ head, cell: (line) => cells[line][i] }));
  fillTable(table, columns, lines, (line) => cells[line].slice(0, 2));
}

function notesList(notes) {
  const summary = element("summary", {}, words("notes", { count: notes.length }));
  const items = notes.map((note) => element("li", {}, note));
  return element("details", { hidden: !notes.length }, summary, element("ul", {}, ...items));
}
