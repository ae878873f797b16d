// The list of recent requests, and the story of one: its timeline, its tries and their candidates.

const DECISIONS_SHOWN = 15;
const CANDIDATES_SHOWN = 10;

// `open` is the id of the row that is open, and `expanded` that of a request whose candidates are
// all shown.
const decisionView = { decisions: [], open: null, detail: null, expanded: null };

const decisionsPath = () => `decisions?limit=${DECISIONS_SHOWN}${byId("decision-filter").value}`;
const linkTo = (id) => html("a", { href: `#request=${id}` }, code(id));
const workerOf = (it) => rankName(it.worker ?? it.instance_id, it.dp_rank);
const hasWorker = (it) => it.instance_id !== undefined;

function destinationOf(it) {
  if (it.result === "refused" || (it.result && !hasWorker(it))) {
    return span("bad", `${it.result.replace("_", " ")}: ${it.refusal ?? it.code ?? "no worker"}`);
  }
  if (!hasWorker(it)) return span("warn", it.queued ? "in the queue" : "not placed yet");
  const prefill = it.tries.findLast((attempt) => attempt.phase === "prefill" && hasWorker(attempt));
  const retries = it.tries.length - (prefill ? 2 : 1);
  return [prefill ? `${workerOf(prefill)} → ` : "", workerOf(it),
    retries > 0 && span("warn", ` after ${retries} other ${retries === 1 ? "try" : "tries"}`)];
}

function statusOf(it) {
  const isPlain = it.result === "ok" || it.status >= 400;
  const text = isPlain ? String(it.status ?? it.result) : (it.result ?? "running").replace("_", " ");
  return span(it.result === null || it.result === "cancelled" ? "muted" : it.result === "ok" ? "" : "bad", text);
}

const DECISION_COLUMNS = [
  ["Age", (it) => duration(it.age_s)],
  ["Id", (it) => linkTo(it.id), "minor"],
  ["Tenant", (it) => it.tenant ?? UNKNOWN, "name minor"],
  ["Model", (it) => (it.lora_name ? `${it.model_name} + ${it.lora_name}` : it.model_name), "name"],
  ["Sent to", destinationOf, "name address"],
  ["Hit", (it) => bar([
    ["delivered", it.cached_tokens / it.prompt_tokens], ["best", it.guessed_tokens / it.prompt_tokens],
  ]), "minor"],
  ["Prompt", (it) => number(it.input_tokens ?? (it.tries.length ? it.prompt_tokens : null)), "number"],
  ["Predicted", (it) => number(it.cached_tokens + it.guessed_tokens), "number minor"],
  ["Delivered", (it) => number(it.delivered_tokens), "number minor"],
  ["First token", (it) => duration(it.ttft_s), "number"],
  ["Status", statusOf, "number"],
];

// ---- One request ----

const tryName = (attempt, at) => `Try ${at + 1}${attempt.phase ? `, ${attempt.phase}` : ""}`;

function timelineOf(it) {
  const endS = it.latency_s ?? Math.max(it.age_s, it.ttft_s ?? 0);
  const placedS = it.tries[0]?.started_s ?? endS;
  const tryStep = (attempt, at) => [
    tryName(attempt, at), attempt.started_s, attempt.ended_s ?? endS,
    [null, "ok"].includes(attempt.outcome) ? "all" : "failed",
    [hasWorker(attempt) && workerOf(attempt), attempt.status, (attempt.outcome ?? "running").replace("_", " ")]
      .filter(Boolean).join(", "),
  ];
  const steps = [
    ["Tokens", 0, it.tokenize_s, "routed", [it.token_source, it.blind].filter(Boolean).join(": ")],
    ["Queue", Math.max(0, placedS - it.queue_s), Math.max(placedS, it.queue_s), "refused",
      it.queued ? "still waiting" : ""],
    ...it.tries.map(tryStep),
    known(it.ttft_s) && ["First token", 0, it.ttft_s, "delivered", it.stream ? "" : "not streamed"],
    [it.result ? "End" : "So far", 0, endS, "best", statusOf(it)],
  ].filter(Boolean);
  return html("table", { class: "timeline" }, steps.map(([name, fromS, toS, style, remark]) =>
    html("tr", {},
      html("td", {}, name),
      html("td", { class: "number" }, duration(toS - fromS)),
      html("td", { class: "track" }, bar([["gap", fromS / endS], [style, (toS - fromS) / endS]])),
      html("td", { class: "name address muted" }, remark))));
}

// Prints scores with the fewest digits that keep different ones apart.
function scoreFormat(scores) {
  const distinct = [...new Set(scores.filter(known))];
  const at = (digits) => (score) => String(Number(score.toPrecision(digits)));
  let digits = 4;
  while (digits < 17 && new Set(distinct.map(at(digits))).size < distinct.length) digits++;
  return (score) => (Math.abs(score) >= 10 ** digits ? score.toFixed(0) : at(digits)(score));
}

function verdictOf(attempt, candidates) {
  const total = counted(attempt.candidate_count, "candidate");
  if (candidates.length < attempt.candidate_count) {
    return `${total}, whose scores newer requests have pushed out.`;
  }
  if (!hasWorker(attempt)) return `${total}. The policy chose none.`;
  const others = (test) => candidates.filter((it) => !it.chosen && known(it.score) && test(it.score)).length;
  const [above, tied] = [others((score) => score > attempt.score), others((score) => score === attempt.score)];
  if (above > 0) return `${total}. The policy's pick passed over ${number(above)} with a higher score.`;
  return `${total}. ${tied > 0 ? `The winner tied with ${counted(tied, "other")}.` : "The highest score won."}`;
}

// Every input to the score gets a column, unless no candidate has a value for it.
function candidateColumns(candidates, winningScore) {
  const inputs = Object.keys(candidates[0]).filter((key) =>
    !["dp_rank", "score"].includes(key) && candidates.some((it) => known(it[key]) && it[key] !== 0));
  const format = scoreFormat(candidates.map((it) => it.score));
  const mark = (it) => (it.chosen ? " ✓" : known(it.score) && it.score === winningScore ? " (tied)" : "");
  return [
    ["candidate", (it) => workerOf(it) + mark(it), "name address"],
    ["score", (it) => (known(it.score) ? format(it.score) : it.chosen ? "∞" : "excluded"), "number"],
    ...inputs.map((key) => [key.replaceAll("_", " "), (it) => number(it[key]), "number"]),
    candidates.some((it) => labelText(it.labels)) && ["labels", (it) => labelText(it.labels), "name"],
  ].filter(Boolean);
}

function candidatesOf(decision, attempt, at) {
  const candidates = attempt.candidates ?? decision.candidates;
  const order = (a, b) => b.chosen - a.chosen || (b.score ?? -Infinity) - (a.score ?? -Infinity) || 0;
  const shown = [...candidates].sort(order)
    .slice(0, decisionView.expanded === decision.id ? Infinity : CANDIDATES_SHOWN);
  const columns = shown.length > 0 && candidateColumns(shown, attempt.score);
  return [
    html("h3", {}, `${tryName(attempt, at)}: ${verdictOf(attempt, candidates)}`),
    columns && html("div", { class: "scrolls" }, table(columns, shown.map((it) =>
      html("tr", { class: it.chosen ? "chosen" : "" }, cells(columns, it))))),
    shown.length < candidates.length &&
      note("", html("button", { "data-expand": decision.id }, `Show all ${number(candidates.length)}`)),
  ];
}

function storyOf(it) {
  const tokens = [
    [it.input_tokens ?? (it.tries.length ? it.prompt_tokens : null), "in the prompt"],
    [it.cached_tokens + it.guessed_tokens, "predicted in cache"],
    [it.delivered_tokens, "delivered from cache"],
    [it.output_tokens, "of output"],
  ].filter(([count]) => known(count)).map(([count, what]) => `${number(count)} ${what}`);
  return html("div", { class: "candidates" },
    facts([
      ["Id", linkTo(it.id)],
      ["Client's id", it.client_id && code(it.client_id)],
      ["Request", [code(it.via), it.model ? ` for ${it.model}` : "", `, ${duration(it.age_s)} ago`]],
      ["Tenant", it.tenant],
      ["Priority", it.priority && String(it.priority)],
      ["Tokens", tokens.join(", ")],
      ["Policy", it.policy_version && code(it.policy_version)],
      ["Refused", it.refusal && span("bad", it.refusal)],
      ["Error", it.code && span("bad", it.code, it.message ? `: ${it.message}` : "")],
    ]),
    it.via !== "route" && timelineOf(it),
    html("div", {}, it.tries.map((attempt, at) => candidatesOf(it, attempt, at))));
}

// Returns `held` if that is the same request and has ended, so what is on show outlives the ring.
async function fetchDecision(id, held) {
  if (held?.asked === id && held.decision?.result) return held;
  const fetched = { asked: id, fetchedMs: performance.now() };
  try {
    return { ...fetched, decision: await get(`decisions/${encodeURIComponent(id)}`) };
  } catch (error) {
    if (error.status !== 404) throw error;
    return fetched;
  }
}

const detailOf = ({ asked, decision, fetchedMs }) => (decision
  ? storyOf({ ...decision, age_s: decision.age_s + (performance.now() - fetchedMs) / 1000 })
  : note("warn", "No request here has the id ", code(asked), ". Another replica may have served it, " +
    "or newer ones have pushed it out; the access log keeps them all."));

// ---- The search ----

let found = null;

const soughtId = () => new URLSearchParams(location.hash.slice(1)).get("request");

async function refreshFound() {
  const id = soughtId();
  const answer = id ? await fetchDecision(id, found) : null;
  if (id !== soughtId()) return;
  found = answer;
  byId("found-card").hidden = !found;
  show("found", found && detailOf(found));
}

// A failure is left to the next poll, which reports it.
function search() {
  found = null;
  refreshFound().then(() => byId("found-card").scrollIntoView({ block: "start" }), () => {});
}

addEventListener("hashchange", search);
byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  history.pushState(null, "", `#${new URLSearchParams({ request: byId("search-id").value.trim() })}`);
  search();
});

// ---- The list ----

async function refreshOpenRow() {
  const { open, detail } = decisionView;
  const answer = open && await fetchDecision(open, detail);
  if (open === decisionView.open) decisionView.detail = answer;
}

function drawDecisionRows() {
  const { decisions, open, detail } = decisionView;
  const columns = DECISION_COLUMNS.filter(([title]) => title !== "Tenant" || decisions.some((it) => it.tenant));
  const rows = decisions.map((it) =>
    openableRow(columns, it, it.id, it.id === open && detail?.asked === open ? detailOf(detail) : null));
  show("decisions", rows.length ? table(columns, rows) : note("muted", "None yet."));
}

// The list holds still while a row is open, is under the pointer or has the keyboard's focus.
function drawDecisions({ decisions }) {
  const pointed = matchMedia("(hover: hover)").matches && byId("decisions").querySelector("tr:hover");
  const held = decisionView.open || pointed || byId("decisions").querySelector(":active, :focus-visible");
  show("decisions-hint", held ? span("warn refused", "paused while you read") : "choose one to see why");
  if (!held) decisionView.decisions = decisions.sort((a, b) => a.age_s - b.age_s);
  drawDecisionRows();
}

onRowChosen("decisions", (id) => {
  decisionView.open = id === decisionView.open ? null : id;
  drawDecisions(decisionView);
  refreshOpenRow().then(drawDecisionRows, () => {});
});

byId("decision-filter").addEventListener("change", () => {
  decisionView.open = null;
});

document.addEventListener("click", ({ target }) => {
  if (!target.dataset.expand) return;
  decisionView.expanded = target.dataset.expand;
  drawDecisionRows();
  show("found", found && detailOf(found));
});
