// Build elements. Strings always become text nodes, so nothing that a user named is read as HTML.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child != null) node.append(child);
  return node;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function figure(value) {
  if (value == null) return "–";
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(3)).toExponential();
  const digits = size > 0.99 && size < 1 ? 6 : 4; // A discount matters by how near to 1 it is.
  return size >= 1000 ? WHOLE.format(value) : String(Number(value.toPrecision(digits)));
}

const tick = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? SHORT.format(value) : figure(value));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const dot = (paint, label) => html("span", {}, html("span", { class: "dot", style: `background:${paint}` }), label);

// Fills `holder` with a table, and keeps its scroll position. With `choose`, rows can be picked.
function showTable(holder, headings, rows, { chosen, choose } = {}) {
  const kinds = headings.map((_, at) => (rows.some((row) => typeof row[at] === "number") ? "number" : null));
  const cell = (value, at) => html("td", { class: kinds[at] }, value instanceof Node ? value : figure(value));
  const picking = (place) =>
    choose && { tabindex: 0, click: () => choose(place), keydown: (event) => event.key === "Enter" && choose(place) };
  const line = (row, place) => html("tr", { class: place === chosen && "chosen", ...picking(place) }, row.map(cell));
  const head = html("tr", {}, headings.map((heading, at) => html("th", { class: kinds[at] }, heading)));
  const scroller = holder.firstChild ?? holder.appendChild(html("div", { class: "scroll" }));
  scroller.replaceChildren(html("table", {}, html("thead", {}, head), html("tbody", {}, rows.map(line))));
}

// Leaves a list alone while its options stay the same, since replacing them would close it.
function showOptions(select, options, chosen) {
  const signature = JSON.stringify(options);
  if (select.dataset.options !== signature) {
    select.dataset.options = signature;
    select.replaceChildren(...options.map(([value, label]) => html("option", { value }, label)));
  }
  select.value = chosen;
}
