// The table of workers, with its filter, its sorting and its pages.

const RANKS_PER_PAGE = 25;
const WARNINGS_SHOWN = 6;
const TIERS = { gpu: "GPU", cpu: "Host", disk: "Disk", external: "External" };

const workerView = { ranks: [], page: 0, sortBy: null, descending: false, open: null };

// All that holds of a rank: one that is drained can also be down.
function statesOf(worker, listener) {
  const isOutlier = ["resting", "probing"].includes(listener.condition);
  const states = [
    worker.health === "down" || (listener.state === "down" && !isOutlier) ? "down" : null,
    isOutlier ? listener.condition : null,
    listener.state === "starting" ? "starting" : null,
    worker.draining || listener.state === "draining" ? "draining" : null,
  ].filter(Boolean);
  return states.length ? states : ["up"];
}

// A row for each rank. An engine that has not yet said what it serves has none, and gets one row.
function ranksOf(worker) {
  const listeners = Object.entries(worker.listeners);
  const pending = { state: "starting", blocks: {}, load: {}, events: {}, warnings: [] };
  return (listeners.length ? listeners : [["0", pending]]).map(([rank, listener]) => {
    const states = statesOf(worker, listener);
    const warnings = [...worker.warnings, ...listener.warnings];
    const isOut = states.some((state) => ["down", "resting"].includes(state));
    const isCutOff = Boolean(listener.endpoint) && !listener.connected;
    return {
      ...listener, worker, states, warnings, isCutOff,
      id: `${worker.instance_id}/${rank}`,
      name: rankName(worker.name, rank),
      severity: isOut ? 2 : Number(states[0] !== "up" || warnings.length > 0 || isCutOff),
    };
  });
}

const heldBlocks = (rank) => sum(Object.keys(TIERS).map((tier) => rank.blocks[tier]));
const reasonsOf = (rank) => rank.warnings.map((warning) => warning.reason).join(" ");
const routingOf = (rank) => (rank.isCutOff ? "disconnected" : rank.routing ?? UNKNOWN);

function matchesFilter(rank, words) {
  const { worker } = rank;
  const text = [
    rank.name, worker.instance_id, worker.model_name, worker.routing_group, worker.role, ...rank.states,
    routingOf(rank), labelText(rank.labels), rank.endpoint, reasonsOf(rank), ...worker.adapters,
  ].join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

// A column that would say the same of every rank is left out.
function workerColumns(ranks) {
  const most = ranks.reduce((largest, rank) => Math.max(largest, heldBlocks(rank)), 1);
  const text = (title, of, style = "") => [title, (rank) => of(rank) ?? UNKNOWN, style, of];
  const figure = (title, of, style = "", format = number) =>
    [title, (rank) => format(of(rank)), `number ${style}`, of];
  const any = (test) => ranks.some(test);
  return [
    text("Worker", (rank) => rank.name, "name address"),
    text("Model", (rank) => rank.worker.model_name, "name minor"),
    any((rank) => rank.worker.routing_group !== "default") &&
      text("Group", (rank) => rank.worker.routing_group, "name minor"),
    any((rank) => rank.worker.role !== "both") && text("Role", (rank) => rank.worker.role),
    ["Health", (rank) => span(`state ${["good", "warn", "bad"][rank.severity]}`, rank.states.join(", ")),
      "", (rank) => rank.severity],
    ["Routing", (rank) => span(routingOf(rank) === "exact" ? "" : "warn", routingOf(rank)), "", routingOf],
    figure("Requests", (rank) => rank.load.active_requests),
    figure("To prefill", (rank) => rank.load.pending_prefill_tokens, "minor"),
    ["Blocks", (rank) => bar(Object.keys(TIERS).map((tier) => [tier, rank.blocks[tier] / most])),
      "minor", heldBlocks],
    ...Object.entries(TIERS).map(([tier, title]) => (tier === "gpu" || any((rank) => rank.blocks[tier])) &&
      figure(title, (rank) => rank.blocks[tier], "minor")),
    figure("Last event", (rank) => rank.last_event_age_s, "minor", duration),
    any((rank) => known(rank.engine_load?.waiting)) && figure("Engine's queue", (rank) => rank.engine_load?.waiting),
    any((rank) => known(rank.engine_load?.kv_usage)) &&
      figure("KV in use", (rank) => rank.engine_load?.kv_usage, "minor", percent),
    any((rank) => labelText(rank.labels)) && text("Labels", (rank) => labelText(rank.labels), "name minor"),
    any(reasonsOf) && text("Warnings", reasonsOf, "warn"),
  ].filter(Boolean);
}

function rankDetail(rank) {
  const { worker, outlier } = rank;
  const blocks = Object.entries(TIERS).filter(([tier]) => rank.blocks[tier]);
  return html("div", {}, rank.warnings.map((warning) => note("warn", warning.message)), facts([
    ["Instance", code(worker.instance_id)],
    ["Model", worker.model_name],
    ["Engine", worker.engine],
    ["Served as", worker.served_names.join(", ")],
    ["Adapters", worker.adapters.join(", ")],
    ["Group", worker.routing_group],
    ["Role", worker.connector ? `${worker.role}, by ${worker.connector}` : worker.role],
    ["Labels", labelText(rank.labels)],
    ["Added by", worker.origin],
    ["Events", rank.endpoint && `${rank.endpoint}, ${rank.connected ? "" : "not "}connected`],
    ["Topic", rank.topic],
    ["Replay", rank.replay_endpoint],
    ["Last event", known(rank.last_event_age_s) && `${duration(rank.last_event_age_s)} ago`],
    ["Blocks", blocks.map(([tier, title]) => `${title} ${number(rank.blocks[tier])}`).join(", ")],
    ["Failures in a row", outlier?.failures > 0 && number(outlier.failures)],
    ["Rested", outlier?.rests > 0 && `${counted(outlier.rests, "time")}, last for ${outlier.cause}`],
    ["Next probe", outlier?.rest_left_s > 0 && `in ${duration(outlier.rest_left_s)}`],
  ]));
}

// Equal warnings are counted once. The button filters the table by the warning's reason.
function drawWarnings(ranks) {
  const groups = new Map();
  for (const { reason, message } of ranks.flatMap((rank) => rank.warnings)) {
    groups.set(message, { reason, message, count: (groups.get(message)?.count ?? 0) + 1 });
  }
  const sorted = [...groups.values()].sort((a, b) => b.count - a.count);
  show("warnings", sorted.slice(0, WARNINGS_SHOWN).map(({ reason, message, count }) =>
    note("warn", html("button", { "data-filter": reason }, counted(count, "rank")), message)),
  sorted.length > WARNINGS_SHOWN && note("muted", "Open a row to read its other warnings."));
}

const NATURAL = new Intl.Collator("en", { numeric: true });

// Until a column is chosen, trouble comes first.
function rankOrder(columns) {
  const key = columns.find(([title]) => title === workerView.sortBy)?.[3];
  const compare = (a, b) => (typeof (a ?? b) === "string"
    ? NATURAL.compare(a ?? "", b ?? "")
    : (a ?? -1) - (b ?? -1));
  const first = key
    ? (a, b) => compare(key(a), key(b)) * (workerView.descending ? -1 : 1)
    : (a, b) => b.severity - a.severity;
  return (a, b) => first(a, b) || NATURAL.compare(a.name, b.name);
}

function sortableHeading([title, , style]) {
  const direction = workerView.descending ? "descending" : "ascending";
  return html("th", { class: style, ...(title === workerView.sortBy && { "aria-sort": direction }) },
    html("button", { "data-sort": title }, title));
}

// Returns the ranks of the current page.
function turnPage(ranks) {
  const last = Math.max(0, Math.ceil(ranks.length / RANKS_PER_PAGE) - 1);
  workerView.page = Math.min(workerView.page, last);
  const start = workerView.page * RANKS_PER_PAGE;
  const shown = ranks.slice(start, start + RANKS_PER_PAGE);
  byId("worker-pager").hidden = last === 0;
  byId("previous-page").disabled = workerView.page === 0;
  byId("next-page").disabled = workerView.page === last;
  byId("worker-range").textContent = `${start + 1}–${start + shown.length} of ${number(ranks.length)}`;
  return shown;
}

function drawWorkers({ ranks }) {
  workerView.ranks = ranks;
  drawWarnings(ranks);
  const words = byId("worker-filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const columns = workerColumns(ranks);
  const matching = ranks.filter((rank) => !words.length || matchesFilter(rank, words));
  const rows = turnPage(matching.sort(rankOrder(columns))).map((rank) =>
    openableRow(columns, rank, rank.id, rank.id === workerView.open ? rankDetail(rank) : null));
  show("workers", rows.length ? table(columns, rows, sortableHeading) : note("muted", ranks.length
    ? "No worker matches the filter."
    : "None yet. Add one with --worker URL or POST /register."));
}

function changeWorkerView(change) {
  drawWorkers(Object.assign(workerView, change));
}

byId("worker-filter").addEventListener("input", () => changeWorkerView({ page: 0 }));
byId("previous-page").addEventListener("click", () => changeWorkerView({ page: workerView.page - 1 }));
byId("next-page").addEventListener("click", () => changeWorkerView({ page: workerView.page + 1 }));
onRowChosen("workers", (id) => changeWorkerView({ open: id === workerView.open ? null : id }));

byId("warnings").addEventListener("click", ({ target }) => {
  if (!target.dataset.filter) return;
  byId("worker-filter").value = target.dataset.filter;
  changeWorkerView({ page: 0 });
});

// Figures start with the largest, and names with the first.
byId("workers").addEventListener("click", ({ target }) => {
  const sortBy = target.dataset.sort;
  if (!sortBy) return;
  const descending = sortBy === workerView.sortBy
    ? !workerView.descending
    : !target.parentNode.classList.contains("name");
  changeWorkerView({ sortBy, descending, page: 0 });
});
