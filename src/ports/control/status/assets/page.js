// Polls the control port and draws what it says. Names, reasons and errors come from users and
// engines, so they only ever become text nodes.
"use strict";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const DECISIONS_SHOWN = 12;
const ROWS_SHOWN = 200;
const SMOOTHING_SAMPLES = 10;
const TIERS = ["gpu", "cpu", "disk", "external"];
const UNKNOWN = "–";

// ---- Elements and numbers -----------------------------------------------------------------------

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (style, ...children) => html("span", { class: style }, ...children);
const note = (style, ...children) => html("p", { class: style }, ...children);

// Leaves a part alone if it did not change, or if the reader is selecting text in it.
function show(id, ...children) {
  const old = byId(id);
  const fresh = fill(old.cloneNode(), {}, children);
  const selection = getSelection();
  if (fresh.isEqualNode(old) || (!selection.isCollapsed && selection.containsNode(old, true))) {
    return;
  }
  old.replaceChildren(...fresh.childNodes);
}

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

function duration(seconds) {
  if (!known(seconds)) return UNKNOWN;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

// A column is [title, row => content, "number" to align it right].
const cells = (columns, row) =>
  columns.map(([, content, style = ""]) => html("td", { class: style }, content(row)));
const underRow = (columns, style, ...children) =>
  html("tr", { class: style }, html("td", { colspan: columns.length }, ...children));

function table(columns, rows) {
  const titles = columns.map(([title, , style = ""]) => html("th", { class: style }, title));
  return html("table", {}, html("tr", {}, titles), rows.flat());
}

const leftOut = (total) =>
  total > ROWS_SHOWN ? note("muted", `and ${number(total - ROWS_SHOWN)} more`) : null;

// `parts` are [class, share of the bar].
function bar(parts) {
  return span("bar", parts.map(([style, share]) => {
    const part = span(style);
    part.style.width = `${(100 * (share || 0)).toFixed(1)}%`;
    return part;
  }));
}

// ---- The control port ---------------------------------------------------------------------------

async function get(path) {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(path, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (!reply.ok) {
    throw Object.assign(new Error(`/${path} answered ${reply.status}`), { status: reply.status });
  }
  return path === "metrics" ? reply.text() : reply.json();
}

// The [label value, number] pairs of a metric that has one label.
function series(metrics, name) {
  const lines = metrics.matchAll(new RegExp(`(?:^|\\n)${name}\\{\\w+="([^\\n]*)"\\} (\\S+)`, "g"));
  const unescape = (text) => text.replace(/\\([^])/g, (_, char) => (char === "n" ? "\n" : char));
  return [...lines].map(([, label, value]) => [unescape(label), Number(value)]);
}

// ---- Hits ---------------------------------------------------------------------------------------

// Between two samples of running totals. NaN if no request ended in between.
const shareOf = (field, from, to) =>
  (to[field] - from[field]) / (to.prompt_tokens - from.prompt_tokens);

function drawTiles({ ranks, history, metrics }) {
  const up = ranks.filter((rank) => rank.state === "up").length;
  const [from, to] = [history.at(-61) ?? history[0], history.at(-1)];
  const lastMinute = (field) => percent(to && shareOf(field, from, to));
  const blocks = series(metrics, "kvroute_index_blocks").map(([, count]) => count);
  show("tiles", [
    ["Ranks up", `${number(up)} of ${number(ranks.length)}`, up < ranks.length ? "bad" : ""],
    ["Requests in flight", number(sum(ranks.map((rank) => rank.load.active_requests)))],
    ["Predicted hits, last minute", lastMinute("predicted_tokens")],
    ["Delivered hits, last minute", lastMinute("reported_tokens")],
    ["Blocks indexed", number(sum(blocks))],
  ].map(([title, value, style = ""]) =>
    html("div", { class: "card" }, span("muted", title), html("strong", { class: style }, value))));
}

function curve(history, field, x, y) {
  let drawing = false;
  return history.map((sample, at) => {
    const share = shareOf(field, history[Math.max(0, at - SMOOTHING_SAMPLES)], sample);
    const move = drawing ? "L" : "M";
    drawing = known(share);
    return drawing ? `${move}${x(sample.age_s).toFixed(1)} ${y(share).toFixed(1)}h0` : "";
  }).join("");
}

function drawChart({ history }) {
  if (!history.length || history[0].requests === history.at(-1).requests) {
    return show("chart", note("muted",
      "No engine has reported a hit through the proxy lately. vLLM needs " +
      "--enable-prompt-tokens-details, SGLang --enable-cache-report, and a stream include_usage."));
  }
  const [width, height, left, top, bottom] = [byId("chart").clientWidth, 190, 42, 8, 22];
  const spanS = 60 * Math.max(1, Math.round(history[0].age_s / 60));
  const x = (ageS) => left + (width - left - 4) * (1 - ageS / spanS);
  const y = (share) => top + (height - top - bottom) * (1 - Math.min(share, 1));
  const label = (atX, atY, anchor, text) => svg("text", { x: atX, y: atY, "text-anchor": anchor }, text);
  const grid = [0, 0.25, 0.5, 0.75, 1].flatMap((share) => [
    svg("line", { x1: left, x2: width, y1: y(share), y2: y(share) }),
    label(left - 6, y(share) + 4, "end", `${100 * share}%`),
  ]);
  const visible = history.filter((sample) => sample.age_s <= spanS);
  const curves = Object.entries({
    delivered: "reported_tokens", predicted: "predicted_tokens", best: "best_tokens",
  }).map(([style, field]) => svg("path", { class: style, d: curve(visible, field, x, y) }));
  show("chart", svg("svg", { height, role: "img", "aria-label": "Cache hits over time" }, grid, curves,
    label(left, height - 4, "start", `${spanS / 60} min ago`), label(width, height - 4, "end", "now")));
}

// ---- Workers ------------------------------------------------------------------------------------

const STATE_STYLES = { up: "good", draining: "warn", down: "bad" };
const rankName = (name, rank) => (Number(rank) > 0 ? `${name}, rank ${rank}` : String(name));

// A row for each rank. An engine that has not yet said what it serves has none, and gets one row.
function ranksOf(worker) {
  const listeners = Object.entries(worker.listeners);
  const pending = { state: "starting", blocks: {}, load: {}, events: {}, warnings: [] };
  return (listeners.length ? listeners : [["0", pending]]).map(([rank, listener], at) => ({
    ...listener,
    worker,
    name: rankName(worker.name, rank),
    warnings: [...(at === 0 ? worker.warnings : []), ...listener.warnings],
  }));
}

function drawWorkers({ ranks }) {
  if (!ranks.length) {
    return show("workers", note("muted", "None yet. Add one with --worker URL or POST /register."));
  }
  const held = (rank) => sum(TIERS.map((tier) => rank.blocks[tier]));
  const most = ranks.reduce((largest, rank) => Math.max(largest, held(rank)), 1);
  const usedTiers = TIERS.filter((tier, at) => at < 2 || ranks.some((rank) => rank.blocks[tier]));
  const columns = [
    ["Worker", (rank) => rank.name],
    ["Model", (rank) => rank.worker.model_name ?? UNKNOWN],
    ["Health", (rank) => span(`state ${STATE_STYLES[rank.state] ?? "warn"}`, rank.state)],
    ["Routing", (rank) => span(rank.routing === "exact" ? "" : "warn", rank.routing ?? UNKNOWN)],
    ["Requests", (rank) => number(rank.load.active_requests), "number"],
    ["To prefill", (rank) => number(rank.load.pending_prefill_tokens), "number"],
    ["Blocks", (rank) => bar(TIERS.map((tier) => [tier, rank.blocks[tier] / most]))],
    ...usedTiers.map((tier) => [
      { gpu: "GPU", cpu: "Host", disk: "Disk", external: "External" }[tier],
      (rank) => number(rank.blocks[tier]),
      "number",
    ]),
    ["Last event", (rank) => duration(rank.last_event_age_s), "number"],
  ];
  // Trouble comes first, so that a large fleet's cut-off never hides it.
  const trouble = (rank) => 2 * (rank.state !== "up") + (rank.warnings.length > 0);
  const shown = [...ranks].sort((a, b) => trouble(b) - trouble(a)).slice(0, ROWS_SHOWN);
  show("workers", table(columns, shown.map((rank) => [
    html("tr", {}, cells(columns, rank)),
    ...rank.warnings.map((warning) => underRow(columns, "warn", warning.message)),
  ])), leftOut(ranks.length));
}

// ---- The policy and refusals --------------------------------------------------------------------

const problem = (title, text) => (text ? note("bad", `${title}: `, html("code", {}, text)) : null);

function drawPolicy({ policy }) {
  const { shadow, config } = policy;
  const setAside = Object.keys(policy.hooks).filter((hook) => policy.hooks[hook].set_aside);
  const problems = [
    problem("The last edit was refused", policy.reload_error),
    problem("Last error", policy.last_error),
    problem("Set aside", setAside.join(", ")),
    problem("The configuration was refused", config?.reload_error),
  ].filter(Boolean);
  show("policy",
    note("", "Version ", html("code", {}, policy.version), `, loaded ${duration(policy.age_s)} ago`),
    note("muted", policy.directory ?? "The shipped default"),
    problems.length ? problems : note("good state", "No errors"),
    shadow && note("muted", "Shadow ", html("code", {}, shadow.version),
      ` disagreed on ${number(shadow.disagreements)} of ${number(shadow.decisions)} decisions`));
}

function drawRefusals({ metrics }) {
  const columns = [
    ["Reason", ([reason]) => html("code", {}, reason)],
    ["Events", ([, count]) => number(count), "number"],
  ];
  const rows = series(metrics, "kvroute_events_filtered_total")
    .filter(([, count]) => count > 0)
    .sort((a, b) => b[1] - a[1])
    .map((row) => html("tr", {}, cells(columns, row)));
  show("refusals", rows.length ? table(columns, rows) : note("muted", "None."));
}

// ---- Decisions ----------------------------------------------------------------------------------

const DECISION_COLUMNS = [
  ["Age", (it) => duration(it.age_s)],
  ["Request", (it) => html("code", {}, it.via)],
  ["Model", (it) => (it.lora_name ? `${it.model_name} + ${it.lora_name}` : it.model_name)],
  ["Sent to", (it) => (it.refusal
    ? span("bad", `refused: ${it.refusal}`)
    : rankName(it.worker ?? it.instance_id, it.dp_rank))],
  ["Hit", (it) => bar([
    ["delivered", it.cached_tokens / it.prompt_tokens], ["best", it.guessed_tokens / it.prompt_tokens],
  ])],
  ["Prompt", (it) => span(it.blind ? "warn" : "", it.blind ? "about " : "", number(it.prompt_tokens)), "number"],
  ["Predicted", (it) => number(it.refusal ? null : it.cached_tokens + it.guessed_tokens), "number"],
  ["Delivered", (it) => number(it.delivered_tokens), "number"],
  ["First token", (it) => duration(it.ttft_s), "number"],
  ["Status", (it) => span(it.status >= 400 ? "bad" : "", it.status || UNKNOWN), "number"],
];

// Every input to the score gets a column, unless no candidate has a value for it.
function candidatesOf(decision) {
  const { candidates } = decision;
  const inputs = Object.keys(candidates[0] ?? {}).filter((key) =>
    !["instance_id", "dp_rank", "score"].includes(key) &&
    candidates.some((it) => known(it[key]) && it[key] !== 0));
  const columns = [
    ["candidate", (it) => rankName(it.worker ?? it.instance_id, it.dp_rank) + (it.chosen ? " ✓" : "")],
    ["score", (it) => (known(it.score) ? number(it.score) : "excluded"), "number"],
    ...inputs.map((key) => [key.replaceAll("_", " "), (it) => number(it[key]), "number"]),
  ];
  const order = (a, b) => b.chosen - a.chosen || (b.score ?? -Infinity) - (a.score ?? -Infinity) || 0;
  const rows = [...candidates].sort(order).slice(0, ROWS_SHOWN)
    .map((it) => html("tr", { class: it.chosen ? "chosen" : "" }, cells(columns, it)));
  return html("div", {},
    note("muted", "Decision ", html("code", {}, decision.id), " under policy ",
      html("code", {}, decision.policy_version),
      decision.blind ? `. It was placed without its tokens: ${decision.blind}` : ""),
    table(columns, rows), leftOut(candidates.length));
}

async function toggleDecision(row) {
  const open = row.getAttribute("aria-expanded") !== "true";
  row.setAttribute("aria-expanded", open);
  if (!open) return row.nextSibling.remove();
  const detail = underRow(DECISION_COLUMNS, "candidates");
  row.after(detail);
  detail.firstChild.append(await get(`decisions/${row.dataset.id}`).then(candidatesOf, (error) =>
    note("muted", error.status === 404 ? "Newer decisions have pushed this one out." : error.message)));
}

// The list holds still while one is open, or has the keyboard's focus.
function drawDecisions({ decisions }) {
  const held = byId("decisions").querySelector('[aria-expanded="true"], :focus-visible');
  show("decisions-hint", held ? "paused while you read" : "choose one to see its candidates");
  if (held) return;
  const rows = decisions.map((it) =>
    html("tr", { "data-id": it.id, tabindex: 0, "aria-expanded": false }, cells(DECISION_COLUMNS, it)));
  show("decisions", rows.length ? table(DECISION_COLUMNS, rows) : note("muted", "None yet."));
}

// A redraw between the press and the release would swallow a click, so the press counts.
for (const type of ["mousedown", "keydown"]) {
  byId("decisions").addEventListener(type, (event) => {
    const row = event.target.closest("tr[data-id]");
    if (row && (event.button === 0 || event.key === "Enter")) toggleDecision(row);
  });
}

// ---- Polling ------------------------------------------------------------------------------------

function setConnection(style, text) {
  show("connection", span(`state ${style}`, text));
}

async function refresh() {
  const [workers, history, policy, decisions, metrics] = await Promise.all(
    ["workers", "history", "policy", `decisions?limit=${DECISIONS_SHOWN}`, "metrics"].map(get));
  const status = { ranks: workers.flatMap(ranksOf), history, policy, decisions, metrics };
  document.querySelector("main").hidden = false;
  for (const draw of [drawTiles, drawChart, drawPolicy, drawRefusals, drawWorkers, drawDecisions]) {
    draw(status);
  }
}

function askForToken() {
  setConnection("warn", sessionStorage.getItem("token") ? "that token was refused" : "locked");
  sessionStorage.removeItem("token");
  document.querySelector("main").hidden = true;
  byId("login").hidden = false;
  byId("token").focus();
}

async function poll() {
  const main = document.querySelector("main");
  const began = performance.now();
  try {
    if (!document.hidden || main.hidden) await refresh();
    main.classList.remove("stale");
    setConnection("good", "live");
  } catch (error) {
    if (error.status === 401) return askForToken();
    main.classList.add("stale");
    setConnection("bad", `not updating: ${error.message}`);
  }
  // A large fleet's answers take a while, and the router has better things to do.
  setTimeout(poll, Math.max(POLL_MS, 4 * (performance.now() - began)));
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // No header can carry other characters, and fetch would throw rather than be refused.
  sessionStorage.setItem("token", byId("token").value.trim().replace(/[^ -~]/g, "?"));
  byId("token").value = "";
  byId("login").hidden = true;
  poll();
});

poll();
