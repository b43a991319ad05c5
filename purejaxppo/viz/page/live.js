// Keeping a dashboard up to date.

const POLL_MILLISECONDS = 2000;
const live = {
  answered: null, // the request that the content is the answer to
  seen: null, // the runs that aren't news, and of those, any that the viewer hasn't yet seen go
  replays: new Map(), // by environment and run
  isPointerDown: false,
  wake: () => {},
};

function request() {
  const { env, across, metric } = state;
  return String(new URLSearchParams({ env, across, metric }));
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
  // From now on, a newer run elsewhere doesn't take the view away.
  remember({ env: view.content.env });
  live.answered = request();
  if (!state.across) offeredRuns(envName()).forEach((name) => live.seen.add(name));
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
  const isCurrent = replay?.identity === new Map(view.content.identities).get(run.name) && own.includes(replay.member ?? run.best);
  return isCurrent ? replay : { text: words("makingReplay") };
}

async function follow() {
  for (;;) {
    const asked = request();
    try {
      if (!document.hidden || !view.content) await refresh();
      say($("#connection"), words("live"));
    } catch (error) {
      say($("#connection"), view.content ? words("offline", { error: error.message }) : error.message);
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
  return [...live.seen ?? []].filter((name) => !offered.includes(name));
}

// The viewer has moved on, so the deleted runs need no further word.
function chooseAnew(changes) {
  for (const name of goneRuns()) live.seen.delete(name);
  return choose(changes);
}

// What has gone wrong, and if there is nothing to draw, why.
function liveSentences(isEmpty) {
  const { folder, problems, environments } = view.content, gone = goneRuns();
  const notices = [gone.length > 0 && words("gone", { names: gone }), ...problems];
  if (!isEmpty) return notices;
  if (live.answered !== request()) return [words("loading")];
  if (!environments.length) return [...notices, words("noRuns", { folder })];
  return [...notices, !state.across && !offeredRuns(envName()).length && words("noRunsHere", { env: envName() })];
}
