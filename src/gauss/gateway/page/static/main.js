import { drawLatency, drawRate } from "./charts.js";
import { showChanges, showFacts, showHealth, showMembers } from "./cluster.js";
import { $ } from "./dom.js";
import { showLog, showLogNote } from "./log.js";

const STATUS_EVERY = 1000, DAG_EVERY = 1500, LOG_EVERY = 2000, DENIED_EVERY = 30000;
const main = document.querySelector("main");

let changes = [];
let choice = "latest"; // Or "newest", or the number of a configuration.

const chosen = () => (choice === "latest" ? changes.at(-1)?.config : choice === "newest" ? undefined : choice);
const logPath = () => (chosen() ? `/live/log/${chosen()}` : "/live/log");
const explain = (error, what) =>
  error.status === 403
    ? `${what} needs an operator's key. To see it, start the gateway with --operator-key FILE.`
    : `${what} cannot be shown: ${error.message}`;

// Gives undefined if the gateway is still reading once the answer is no longer `wanted`.
async function get(path, wanted = () => true) {
  while (wanted() && !document.hidden) {
    const response = await fetch(path, { headers: { Authorization: `Bearer ${sessionStorage.token}` } });
    if (response.status === 202) continue;
    const body = await response.json();
    if (!response.ok) throw Object.assign(new Error(body.message), { status: response.status });
    return wanted() ? body : undefined;
  }
}

// Runs `step` again after the delay that it returns, but only while someone can see the page.
// The function that this returns cuts the delay short.
function repeat(step) {
  let wake, hurried;
  (async () => {
    for (;;) {
      hurried = false;
      const delay = document.hidden || !sessionStorage.token ? null : await step();
      if (hurried) continue;
      await new Promise((resolve) => {
        wake = resolve;
        if (delay) setTimeout(resolve, delay);
      });
    }
  })();
  return () => {
    hurried = true;
    wake?.();
  };
}

function showChoice() {
  showChanges(changes, chosen());
  $("show-change").disabled = !changes.length;
  $("show-change").ariaPressed = choice === "latest" && changes.length > 0;
  $("show-newest").ariaPressed = !chosen();
}

function showStatus({ status, history, samples, probing, probe_problem }) {
  const path = logPath(), hadDag = !$("dag-card").hidden;
  changes = history.filter(({ via }) => via !== "genesis");
  main.hidden = false;
  $("dag-card").hidden = status.engine !== "dag";
  $("rate-note").textContent = probing ? "commands a second, from all clients" : "writes a second, by one client that waits for each";
  $("latency-note").textContent = probing ? "ms for a read through consensus" : "ms for a write: the median, and fainter the longest";
  if (probe_problem) $("latency-note").textContent = `not measured: ${probe_problem}`;
  showFacts(status, samples);
  showMembers(status);
  showChoice();
  drawRate($("rate"), samples, changes);
  drawLatency($("latency"), samples, changes);
  if (path !== logPath() || !$("log").firstChild) refreshLog();
  if (!hadDag) refreshDag();
}

const refreshStatus = repeat(async () => {
  try {
    const found = await get("/live/status");
    if (found) showStatus(found);
    main.classList.remove("stale");
  } catch (error) {
    main.classList.add("stale");
    if (error.status === 401) useToken("", ["The gateway did not accept that token."]);
    else showHealth("no answer", "bad", [error.status ? error.message : `The gateway does not answer (${error}).`]);
  }
  return STATUS_EVERY;
});

const refreshLog = repeat(async () => {
  if (main.hidden) return null;
  const path = logPath();
  try {
    const lines = await get(path, () => path === logPath());
    if (lines) showLog(lines, path);
  } catch (error) {
    showLogNote(explain(error, "The log"));
    if (error.status === 403 || error.status === 410) return DENIED_EVERY;
  }
  return LOG_EVERY;
});

const refreshDag = repeat(async () => {
  if ($("dag-card").hidden) return null;
  let picture, problem;
  try {
    picture = (await get("/live/dag"))?.svg;
  } catch (error) {
    problem = error;
  }
  // As an image, a drawing can neither run a script nor load anything.
  if (picture) $("dag").src = `data:image/svg+xml,${encodeURIComponent(picture)}`;
  $("dag").hidden = !picture;
  $("dag-note").hidden = !problem;
  $("dag-note").textContent = problem ? explain(problem, "The DAG") : "";
  return DAG_EVERY;
});

function refresh() {
  refreshStatus();
  refreshLog();
  refreshDag();
}

function useToken(token, problems) {
  sessionStorage.token = token;
  $("login").hidden = Boolean(token);
  if (token) return refresh();
  main.hidden = true;
  showHealth("needs the token", "", problems);
}

function readLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", "/");
  useToken(token ?? sessionStorage.token ?? "");
}

function choose(value) {
  choice = value;
  showChoice();
  if ($("log").dataset.path !== logPath()) showLogNote("Reading…");
  refreshLog();
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken($("token").value.trim());
  $("login").reset();
});
$("show-change").addEventListener("click", () => choose("latest"));
$("show-newest").addEventListener("click", () => choose("newest"));
$("changes").addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button) choose(Number(button.value));
});
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", readLink);
readLink();
