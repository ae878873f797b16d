// The tiles, the charts, the tenants, the policy and the refused events.

const SMOOTHING_SAMPLES = 10;

// Each is a figure between two samples of running totals, and NaN if nothing happened in between.
const ratio = (top, bottom) => (from, to) => (to[top] - from[top]) / (to[bottom] - from[bottom]);
const rate = (field) => (from, to) => (to[field] - from[field]) / (from.age_s - to.age_s);
const DELIVERED = ratio("reported_tokens", "prompt_tokens");
const PREDICTED = ratio("predicted_tokens", "prompt_tokens");
const ROUTED = ratio("route_predicted_tokens", "route_prompt_tokens");

const tile = (title, value, detail, style = "") => html("div", { class: "card" },
  span("muted", title), html("strong", { class: style }, value), span("muted", detail));

function fleetTile(ranks) {
  const count = (test) => ranks.filter(test).length;
  const healthy = count((rank) => rank.severity === 0);
  const states = ["down", "resting", "probing", "draining", "starting"]
    .map((state) => [count((rank) => rank.states.includes(state)), state]);
  const detail = [...states, [count((rank) => rank.warnings.length > 0), "with warnings"]]
    .filter(([many]) => many > 0).map(([many, what]) => `${number(many)} ${what}`).join(", ");
  const isBad = ranks.every((rank) => rank.isCutOff) || ranks.some((rank) => rank.severity === 2);
  return tile("Healthy ranks", `${number(healthy)} of ${number(ranks.length)}`, detail,
    healthy === ranks.length ? "" : isBad ? "bad" : "warn");
}

function drawTiles({ ranks, history, summary }) {
  const [from, to] = [history.at(-61) ?? history[0], history.at(-1)];
  const lastMinute = (figure) => to && figure(from, to);
  const [failed, refused] = ["failed", "refused"].map((field) => lastMinute(ratio(field, "ended")));
  const usesRoute = to?.route_prompt_tokens > 0;
  const usesProxy = !usesRoute || to.prompt_tokens > 0;
  const times = (title, { p50, p95 }) =>
    tile(title, duration(p50), known(p95) && `median; p95 ${duration(p95)}`);
  show("tiles",
    fleetTile(ranks),
    tile("Requests a second", number(lastMinute(rate("ended"))),
      `${number(sum(ranks.map((rank) => rank.load.active_requests)))} in flight`),
    tile("Failed, last minute", percent(failed), `${percent(refused)} refused`, failed > 0 ? "bad" : ""),
    tile("In the queue", number(summary.queued),
      summary.queued > 0 && `the longest for ${duration(summary.longest_wait_s)}`),
    times("First token", summary.ttft_s),
    times("Whole reply", summary.latency_s),
    usesProxy && tile("Delivered hits, last minute", percent(lastMinute(DELIVERED)),
      `${percent(lastMinute(PREDICTED))} predicted`),
    usesRoute && tile("Hits of /route, last minute", percent(lastMinute(ROUTED)),
      `${percent(lastMinute(ratio("route_best_tokens", "route_prompt_tokens")))} at best`));
}

// ---- Charts ----

// The least of 1, 2 and 4 times a power of ten that is not below `most`.
function roundUp(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return [1, 2, 4, 10].map((factor) => factor * power).find((bound) => bound >= most) || 1;
}

// `figures` are by class. Returns the classes that had something to draw.
function drawChart(id, history, figures, { format, top, empty }) {
  const spanS = 60 * Math.max(1, Math.round((history[0]?.age_s ?? 0) / 60));
  const samples = history.filter((sample) => sample.age_s <= spanS);
  const curves = Object.entries(figures).map(([style, figure]) =>
    [style, samples.map((sample, at) => figure(samples[Math.max(0, at - SMOOTHING_SAMPLES)], sample))])
    .filter(([style, values]) => values.some((value) => known(value) && (top || style === "all" || value > 0)));
  if (!curves.length) {
    show(id, note("muted", empty));
    return [];
  }
  const most = top ?? roundUp(Math.max(...curves.flatMap(([, values]) => values.filter(known))));
  const [width, height, left, above, below] = [byId(id).clientWidth, 130, 48, 8, 22];
  const x = (ageS) => left + (width - left - 4) * (1 - ageS / spanS);
  const y = (value) => above + (height - above - below) * (1 - Math.min(value / most, 1));
  const label = (atX, atY, anchor, text) => svg("text", { x: atX, y: atY, "text-anchor": anchor }, text);
  const grid = [0, most / 2, most].map((value) => [
    svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    label(left - 6, y(value) + 4, "end", format(value)),
  ]);
  const path = (values) => values.map((value, at) => (known(value)
    ? `${known(values[at - 1]) ? "L" : "M"}${x(samples[at].age_s).toFixed(1)} ${y(value).toFixed(1)}h0`
    : "")).join("");
  show(id, svg("svg", { height, role: "img", "aria-label": `The last ${spanS / 60} min` }, grid,
    curves.map(([style, values]) => svg("path", { class: style, d: path(values) })),
    label(left, height - 4, "start", `${spanS / 60} min ago`), label(width, height - 4, "end", "now")));
  return curves.map(([style]) => style);
}

function drawCharts({ history }) {
  drawChart("rates", history, { all: rate("ended"), refused: rate("refused"), failed: rate("failed") },
    { format: number, empty: "None yet." });
  drawChart("first-tokens", history, { all: ratio("ttft_s", "streams") },
    { format: duration, empty: "No streamed request lately." });
  const drawn = drawChart("chart", history, {
    delivered: DELIVERED, predicted: PREDICTED, best: ratio("best_tokens", "prompt_tokens"), routed: ROUTED,
  }, {
    format: (share) => `${100 * share}%`,
    top: 1,
    empty: "No hit is known lately. They come from /route, from engines' events, or from usage: " +
      "vLLM needs --enable-prompt-tokens-details for that, and SGLang --enable-cache-report.",
  });
  const names = { best: "best available", routed: "/route" };
  show("chart-legend", drawn.map((style) => span(style, names[style] ?? style)));
}

// ---- Tenants, the policy and refused events ----

function drawTenants({ summary }) {
  const column = (title, field, style = "") => [title, (it) => number(it[field]), `number ${style}`];
  const columns = [
    ["Tenant", (it) => it.tenant, "name"],
    column("In flight", "active"), column("Queued", "queued"), column("Requests", "requests"),
    column("Refused", "refused"), column("Failed", "failed"),
    column("Prompt tokens", "prompt_tokens", "minor"), column("Output tokens", "output_tokens", "minor"),
  ];
  const tenants = summary.tenants.sort((a, b) => b.requests + b.queued - a.requests - a.queued);
  byId("tenants-card").hidden = tenants.length === 0;
  show("tenants", plainTable(columns, tenants));
}

const errorNote = (title, text) => (text ? note("bad", `${title}: `, code(text)) : null);

const policyErrors = (whose, policy) => (policy ? [
  errorNote(`The last edit of the ${whose} was refused`, policy.reload_error),
  errorNote(`The ${whose}'s last error`, policy.last_error),
  errorNote(`Set aside in the ${whose}`,
    Object.keys(policy.hooks).filter((hook) => policy.hooks[hook].set_aside).join(", ")),
] : []);

function drawPolicy({ policy }) {
  const { shadow, config, keys } = policy;
  const errors = [
    ...policyErrors("policy", policy),
    ...policyErrors("shadow", shadow),
    errorNote("The configuration was refused", config?.reload_error),
    errorNote("This setting needs a restart", config?.needs_restart),
    errorNote("The key file was refused, so the old keys still work", keys?.reload_error),
  ].filter(Boolean);
  show("policy",
    note("", "Version ", code(policy.version), `, loaded ${duration(policy.age_s)} ago`),
    note("muted", policy.directory ?? "The shipped default"),
    errors.length ? errors : note("good state", "No errors"),
    shadow && note("muted", "Shadow ", code(shadow.version),
      ` disagreed on ${number(shadow.disagreements)} of ${number(shadow.decisions)} decisions`));
}

function drawRefusals({ summary }) {
  const columns = [
    ["Reason", ([reason]) => code(reason), "name"],
    ["Events", ([, count]) => number(count), "number"],
  ];
  const rows = Object.entries(summary.refused_events).sort((a, b) => b[1] - a[1]);
  show("refusals", rows.length ? plainTable(columns, rows) : note("muted", "None."));
}
