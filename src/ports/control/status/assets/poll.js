// Polls the control port, and says whether what the page shows is current.

const POLL_MS = 1000;
const LONGEST_POLL_MS = 3000;
const STALE_MS = 2500; // past the time at which an answer was due

const main = document.querySelector("main");
const connection = { drawnMs: null, dueMs: Infinity, error: null, locked: false };

// It runs on its own timer, since a stalled router neither answers nor fails.
function drawConnection() {
  if (connection.locked || (connection.drawnMs === null && !connection.error)) return;
  const nowMs = performance.now();
  const isStale = Boolean(connection.error) || nowMs > connection.dueMs + STALE_MS;
  const since = connection.drawnMs === null ? "" : ` for ${duration((nowMs - connection.drawnMs) / 1000)}`;
  main.classList.toggle("stale", isStale);
  patch(byId("connection"), html("div", {}, isStale
    ? span("state bad", `not updating${since}: ${connection.error ?? "no answer"}`)
    : span("state good", "live")));
}

async function refresh() {
  const [workers, history, policy, summary, decisions] = await Promise.all([
    ...["workers", "history", "policy", "summary", decisionsPath()].map(get), refreshFound(), refreshOpenRow(),
  ]);
  const status = { ranks: workers.flatMap(ranksOf), history, policy, summary, decisions };
  main.hidden = false;
  for (const draw of [drawTiles, drawCharts, drawWorkers, drawDecisions, drawTenants, drawPolicy, drawRefusals]) {
    draw(status);
  }
}

function askForToken() {
  connection.locked = true;
  byId("connection").replaceChildren(
    span("state warn", sessionStorage.getItem("token") ? "that token was refused" : "locked"));
  sessionStorage.removeItem("token");
  main.hidden = true;
  byId("login").hidden = false;
  byId("token").focus();
}

// A hidden tab asks nothing, and so shows as stale until its first answer after that.
async function poll() {
  const beganMs = performance.now();
  let delayMs = POLL_MS;
  try {
    if (!document.hidden || main.hidden) {
      await refresh();
      const nowMs = performance.now();
      // A large fleet's answers take a while, and the router has better things to do.
      delayMs = Math.min(Math.max(POLL_MS, 4 * (nowMs - beganMs)), LONGEST_POLL_MS);
      Object.assign(connection, { drawnMs: nowMs, dueMs: nowMs + delayMs, error: null });
    }
  } catch (error) {
    if (error.status === 401) return askForToken();
    connection.error = error.message;
  }
  drawConnection();
  setTimeout(poll, delayMs);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // No header can carry other characters, and fetch would throw rather than be refused.
  sessionStorage.setItem("token", byId("token").value.trim().replace(/[^ -~]/g, "?"));
  byId("token").value = "";
  byId("login").hidden = true;
  connection.locked = false;
  poll();
});

document.addEventListener("visibilitychange", drawConnection);
setInterval(drawConnection, POLL_MS / 2);
poll();
