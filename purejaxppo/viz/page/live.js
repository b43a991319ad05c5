// Keeping a dashboard up to date, and choosing among its runs.

const POLL_MILLISECONDS = 2000;
const live = {
  answered: null, // the request that the content is the answer to
  seen: null, // the runs that aren't news
  replays: new Map(), // by environment and run
  isPointerDown: false,
  wake: () => {},
};

function request() {
  const { env, across, metric, runs, hidden } = state;
  const lists = [...runs.map((name) => ["run", name]), ...hidden.map((name) => ["hide", name])];
  return String(new URLSearchParams([...Object.entries({ env, across, metric }), ...lists]));
}

function wakeUp() {
  if (request() !== live.answered) live.wake();
}

async function ask(address) {
  const response = await fetch(address);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function refresh() {
  const asked = request(), content = await ask(`content?${asked}&known=${view.content?.version}`);
  // Drawing would cut short a drag or a click.
  if (asked !== request() || live.isPointerDown) return;
  const isNews = content || asked !== live.answered;
  view.content = content ?? view.content;
  live.seen ??= new Set(offeredRuns());
  // From now on, newer runs push neither this environment nor these runs out of the view.
  const shown = view.content.shown.map(([name]) => name);
  remember({ env: view.content.env, runs: [...new Set([...state.runs, ...shown])] });
  live.answered = request();
  if (isNews) await draw();
  const run = view.page && drawReplay();
  if (run) {
    const key = scoped(run.name), known = liveReplay(run).version;
    const replay = await ask(`replay?${new URLSearchParams({ run: run.name, member: run.best, known })}`);
    if (replay) live.replays.set(key, replay);
    if (replay && view.page) drawReplay();
  }
}

// Not one of a deleted run with the same name, nor of a member in another environment.
function liveReplay(run) {
  const replay = live.replays.get(scoped(run.name)), own = view.page.members.member.slice(run.first, run.first + run.size);
  const isCurrent = replay?.identity === new Map(view.content.shown).get(run.name) && own.includes(replay.member ?? run.best);
  return isCurrent ? replay : { text: "Making a replay…" };
}

async function follow() {
  for (;;) {
    const asked = request();
    try {
      if (!document.hidden || !view.content) await refresh();
      say($("#connection"), "Live");
    } catch (error) {
      say($("#connection"), `Not updating: ${error.message}. Is purejaxppo dashboard still running?`);
    }
    if (asked !== request() && live.answered !== request()) continue;
    await new Promise((resolve) => setTimeout((live.wake = resolve), POLL_MILLISECONDS));
  }
}

function offeredRuns(env) {
  return [...new Set(view.content.environments.filter(({ name }) => !env || name === env).flatMap(({ runs }) => runs))];
}

function goneRuns() {
  const offered = offeredRuns();
  return state.runs.filter((name) => !offered.includes(name));
}

// The viewer has moved on, so the deleted runs need no further word.
function chooseAnew(changes) {
  const gone = view.content.folder ? goneRuns() : [];
  return choose({ ...changes, runs: (changes.runs ?? state.runs).filter((name) => !gone.includes(name)) });
}

function tickRuns(names, isShown) {
  const change = (list, isIn) => names.reduce((each, name) => toggled(each, name, isIn), list);
  return chooseAnew({ runs: change(state.runs, isShown), hidden: change(state.hidden, !isShown) });
}

function pickableRuns() {
  return offeredRuns(state.across ? "" : envName());
}

function drawPicker() {
  const names = pickableRuns(), shown = names.filter((name) => state.runs.includes(name) && !state.hidden.includes(name));
  $("#picker").hidden = !names.length;
  if (live.answered === request()) {
    if (!state.across) names.forEach((name) => live.seen.add(name));
    if (!shown.length) $("#picker").open = true;
  }
  fill($("#picker summary"), `Showing ${shown.length} of ${names.length} run${names.length > 1 ? "s" : ""}`);
  fill($("#picker span"), ...names.map((name) =>
    element("label", { "data-key": name }, element("input", { type: "checkbox", checked: shown.includes(name), "data-run": name }), " ", name)));
}

// What has gone wrong, and if there is nothing to draw, why.
function liveSentences(isEmpty) {
  const { folder, problems, environments } = view.content, gone = goneRuns(), names = pickableRuns();
  const notices = [gone.length > 0 && `${listed(gone)} ${gone.length > 1 ? "are" : "is"} no longer in this folder.`, ...problems];
  if (!isEmpty) return notices;
  if (live.answered !== request()) return ["Loading…"];
  if (!environments.length) return [...notices, `There is no run${problems.length ? " to read" : ""} in ${folder}. A new one will appear here, such as from this command:`];
  if (!names.length) return [...notices, `There is no run in ${envName()}. Choose another environment above.`];
  return [...notices, names.every((name) => state.hidden.includes(name)) ? "No run is ticked. Tick one in the list above." : "Tick another run in the list above."];
}
