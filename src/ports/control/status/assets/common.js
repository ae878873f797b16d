// Elements, numbers and tables. Names, reasons and errors come from users and engines, so they only
// ever become text nodes. page.c joins the scripts, starting with this one.
"use strict";

const UNKNOWN = "–";

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== false));
  return node;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (style, ...children) => html("span", { class: style }, ...children);
const note = (style, ...children) => html("p", { class: style }, ...children);
const code = (text) => html("code", {}, text);

// Changes only the nodes that differ, so the others keep their focus, scrolling and clicks.
function patch(old, fresh) {
  const children = [...fresh.childNodes];
  while (old.childNodes.length > children.length) old.lastChild.remove();
  children.forEach((child, at) => {
    const before = old.childNodes[at];
    if (!before) return old.append(child);
    if (before.isEqualNode(child)) return;
    const sameShell = child.hasChildNodes() && before.cloneNode().isEqualNode(child.cloneNode());
    return sameShell ? patch(before, child) : before.replaceWith(child);
  });
}

// Redraws a part. While the reader has text selected in it, it holds still and says so.
function show(id, ...children) {
  const part = byId(id);
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(part, true);
  part.classList.toggle("paused", selected);
  if (!selected) patch(part, html("div", {}, children));
}

// ---- Numbers ----

const known = (value) => typeof value === "number" && Number.isFinite(value);
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const percent = (share) => (known(share) ? `${(100 * share).toFixed(1)}%` : UNKNOWN);

// Making a format costs far more than using one.
const SMALL = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const HUGE = new Intl.NumberFormat("en", { notation: "compact" });

function number(value) {
  if (!known(value)) return UNKNOWN;
  const size = Math.abs(value);
  return (size < 100 ? SMALL : size < 1e7 ? WHOLE : HUGE).format(value);
}

const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function duration(seconds) {
  if (!known(seconds)) return UNKNOWN;
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds > 0 && seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

const rankName = (name, rank) => (Number(rank) > 0 ? `${name}, rank ${rank}` : String(name));
const labelText = (labels) =>
  Object.entries(labels ?? {}).map(([name, value]) => `${name}=${value}`).join(" ");

// ---- Tables ----

// A column is [title, row => content, its classes, row => what to sort by]. The classes are "number"
// to align it right, "name" to let it wrap, and "minor" to hide it on a narrow screen.
const cells = (columns, row) =>
  columns.map(([, content, style = ""]) => html("td", { class: style }, content(row)));
const heading = ([title, , style = ""]) => html("th", { class: style }, title);
const table = (columns, rows, head = heading) =>
  html("table", {}, html("tr", {}, columns.map(head)), rows);
const plainTable = (columns, rows) =>
  table(columns, rows.map((row) => html("tr", {}, cells(columns, row))));

// A row that opens. `detail` is null while it is closed.
const openableRow = (columns, row, id, detail) => [
  html("tr", { "data-id": id, tabindex: 0, "aria-expanded": detail !== null }, cells(columns, row)),
  detail && html("tr", { class: "detail" }, html("td", { colspan: columns.length }, detail)),
];

// Calls `toggle` with the id of a row that is clicked, or gets Enter.
function onRowChosen(part, toggle) {
  for (const type of ["click", "keydown"]) {
    byId(part).addEventListener(type, (event) => {
      const row = event.target.closest("a") ? null : event.target.closest("tr[data-id]");
      if (row && (type === "click" ? getSelection().isCollapsed : event.key === "Enter")) {
        getSelection().removeAllRanges();
        toggle(row.dataset.id);
      }
    });
  }
}

// `pairs` are [name, content]. Those with no content are left out.
const facts = (pairs) => html("dl", {}, pairs
  .filter(([, content]) => content)
  .map(([name, content]) => [html("dt", {}, name), html("dd", {}, content)]));

// `parts` are [class, share of the bar].
function bar(parts) {
  return span("bar", parts.map(([style, share]) => {
    const part = span(style);
    part.style.width = `${(100 * (share || 0)).toFixed(1)}%`;
    return part;
  }));
}

// ---- The control port ----

const TIMEOUT_MS = 10000;

async function get(path) {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(path, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (!reply.ok) {
    throw Object.assign(new Error(`/${path} answered ${reply.status}`), { status: reply.status });
  }
  // An id has 64 bits, which a number would round.
  return JSON.parse((await reply.text()).replace(/"instance_id":(\d+)/g, '"instance_id":"$1"'));
}
