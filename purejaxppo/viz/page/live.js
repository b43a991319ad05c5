// Keeping a dashboard up to date.
//
// The content is the data that the server sends, and a replay is a video of one episode.

const POLL_MILLISECONDS = 2000;
const live = {
  answered: null, // the request that the content is the answer to
  seen: null, // the runs that the viewer has seen. A deleted one stays until the viewer moves on.
  replays: new Map(), // by environment and run
  isPointerDown: false,
  wake: () => {}, // ends the wait for the next poll
};

// The query that asks for what the viewer has chosen.
function request() {
  const { env, across, metric } = state;
  return String(new URLSearchParams({ env, across, metric }));
}

// Poll at once if the viewer has chosen something that the content lacks.
function wakeUp() {
  if (request() !== live.answered) live.wake();
}

async function fetchJson(address) {
  const response = await fetch(address);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// Ask the server for newer content, and draw the page again if anything has changed.
async function refresh() {
  const asked = request();
  // The answer is null if the content is still the known version.
  const content = await fetchJson(`content?${asked}&known=${view.content?.version}`);
  if (asked !== request()) return; // the viewer has chosen something else meanwhile
  if (live.isPointerDown) return; // drawing would cut short a drag or a click

  const needsDrawing = Boolean(content) || asked !== live.answered;
  if (content) view.content = content;
  live.seen ??= new Set(offeredRuns());
  // From now on, a newer run in another environment doesn't take the view away.
  remember({ env: view.content.env });
  live.answered = request();
  if (!state.across) {
    for (const name of offeredRuns(envName())) live.seen.add(name);
  }
  if (needsDrawing) await draw();
  if (view.page) await refreshReplay();
}

// Ask the server for a newer replay of the chosen run, and show it if there is one.
async function refreshReplay() {
  const run = drawReplay();
  if (!run) return;
  const key = scoped(run.name);
  const query = new URLSearchParams({
    run: run.name,
    member: run.best,
    known: liveReplay(run).version,
  });
  const replay = await fetchJson(`replay?${query}`);
  if (!replay) return;
  live.replays.set(key, replay);
  if (view.page) drawReplay(); // the viewer may have left the tab meanwhile
}

// The run's latest replay, unless it is of a deleted run with the same name, or of a member in
// another environment.
function liveReplay(run) {
  const replay = live.replays.get(scoped(run.name));
  const identity = new Map(view.content.identities).get(run.name);
  const members = view.page.members.member.slice(run.first, run.first + run.size);
  if (replay && replay.identity === identity && members.includes(replay.member ?? run.best)) {
    return replay;
  }
  return { text: words("makingReplay") };
}

async function pollForever() {
  while (true) {
    const asked = request();
    try {
      if (!document.hidden || !view.content) await refresh();
      say($("#connection"), words("live"));
    } catch (error) {
      // Until the first content has come, there are no sentences to choose from.
      const message = view.content ? words("offline", { error: error.message }) : error.message;
      say($("#connection"), message);
    }
    const hasNewRequest = asked !== request() && live.answered !== request();
    if (!hasNewRequest) await waitForNextPoll();
  }
}

function waitForNextPoll() {
  return new Promise((resolve) => {
    live.wake = resolve;
    setTimeout(resolve, POLL_MILLISECONDS);
  });
}

// The names of the runs in one environment, or without `env`, in all.
function offeredRuns(env) {
  const environments = view.content.environments.filter(({ name }) => !env || name === env);
  return unique(environments.flatMap(({ runs }) => runs));
}

function deletedRuns() {
  if (!live.seen) return [];
  const offered = offeredRuns();
  return [...live.seen].filter((name) => !offered.includes(name));
}

// Change the state and draw the page, as `choose` does, and also drop the notice of deleted runs.
function chooseAnew(changes) {
  for (const name of deletedRuns()) live.seen.delete(name);
  return choose(changes);
}

// Sentences about what has gone wrong in a dashboard's folder.
function liveNotices() {
  const notices = [];
  const deleted = deletedRuns();
  if (deleted.length) notices.push(words("gone", { names: deleted }));
  return [...notices, ...view.content.problems];
}

// Sentences that say why a dashboard has nothing to draw.
function whyEmpty() {
  if (live.answered !== request()) return [words("loading")];
  const { folder, environments } = view.content;
  const sentences = liveNotices();
  if (!environments.length) {
    sentences.push(words("noRuns", { folder }));
  } else if (!state.across && !offeredRuns(envName()).length) {
    sentences.push(words("noRunsHere", { env: envName() }));
  }
  return sentences;
}
