// Changing the document no more than it has to, so that focus and selection outlive new results.

const $ = (selector) => document.querySelector(selector);

// An attribute that is false is left out. `data-key` names an element among its siblings.
function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children);
  return node;
}

function fill(parent, ...children) {
  const focused = document.activeElement, selection = getSelection();
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
  patchChildren(parent, [...element("div", {}, ...children).childNodes]);
  // A row that moves in the ranking loses both, and so does a number that changes.
  if (parent.contains(focused) && focused !== document.activeElement) focused.focus({ preventScroll: true });
  const ends = [[anchorNode, anchorOffset], [focusNode, focusOffset]];
  if (!isCollapsed && ends.every(([node]) => node.isConnected) && ends.some(([node]) => parent.contains(node))) {
    selection.setBaseAndExtent(...ends.flatMap(([node, at]) => [node, Math.min(at, node.length ?? node.childNodes.length)]));
  }
}

function patchChildren(parent, wanted) {
  const identity = (node, i) => `${node.nodeName} ${node.dataset?.key ?? `at ${i}`}`;
  const old = new Map([...parent.childNodes].map((node, i) => [identity(node, i), node]));
  const nodes = wanted.map((fresh, i) => {
    const node = old.get(identity(fresh, i));
    old.delete(identity(fresh, i));
    return node ? patched(node, fresh) : fresh;
  });
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patched(node, fresh) {
  if (node instanceof Text) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return node;
  }
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  if (node instanceof HTMLInputElement) node.checked = fresh.checked;
  patchChildren(node, [...fresh.childNodes]);
  return node;
}

// Sentences in a paragraph, which takes no room without any.
function say(node, ...sentences) {
  const text = sentences.flat().filter(Boolean).join(" ");
  node.hidden = !text;
  fill(node, text);
}

// Options are [value, text]. It shows the state's choice if that is offered, and gives what it shows.
function fillSelect(name, options, fallback = options[0][0]) {
  const select = $(`select[name=${name}]`);
  const value = options.some(([each]) => each === state[name]) ? state[name] : fallback;
  fill(select, ...options.map(([each, text]) => element("option", { value: each, "data-key": each }, text ?? each)));
  if (select.value !== value) select.value = value;
  return value;
}

// Columns are [head, a row's cell, a class].
function fillTable(table, columns, rows, keyOf) {
  const cells = (tag, content) => columns.map((column) =>
    element(tag, { "data-key": column[0], class: column[2] ?? false }, content(column)));
  fill(
    table,
    element("tr", {}, ...cells("th", ([head]) => head)),
    ...rows.map((row) => element("tr", { "data-key": `row ${keyOf(row)}` }, ...cells("td", ([, cell]) => cell(row)))),
  );
}

// These lines of a table that Python has written out.
function fillSheet(table, { heads, cells }, lines) {
  fillTable(table, heads.map((head, i) => [head, (line) => cells[line][i]]), lines, (line) => cells[line].slice(0, 2));
}

function notesList(notes) {
  const items = notes.map((note) => element("li", {}, note));
  return element("details", { hidden: !notes.length }, element("summary", {}, words("notes", { count: notes.length })), element("ul", {}, ...items));
}
