// Drawing the whole page from the content and the state, and changing the state.
//
// The content is the data that Python sends, and the state is what the viewer has chosen.

async function draw() {
  if (!view.content) return;
  const { pages, tasks } = view.content;
  // A report without the tab "Across tasks" will never get one, whatever the address asks for.
  if (state.across && !tasks && !isDashboard()) remember({ across: false });
  view.page = state.across ? null : pages.find(({ name }) => name === envName());
  const noneIsTicked = Boolean(view.page) && !tickedRuns().length;
  if (noneIsTicked) view.page = null;
  const showsTasks = state.across && Boolean(tasks);

  $("#environment").hidden = !view.page;
  $("#tasks").hidden = !showsTasks;
  drawPicker();
  drawTabs();
  drawNotices({ isEmpty: !view.page && !showsTasks, noneIsTicked });
  const title = showsTasks ? words("across") : environmentTitle();
  document.title = title;
  fill($("#title"), title);

  let charts = [];
  if (view.page) charts = drawEnvironment();
  else if (showsTasks) charts = drawTasks();
  await Promise.all(charts);
  if (isDashboard()) remember(); // so that the curves keep their colours after a reload
  // Tests and benchmarks wait for this count.
  document.body.dataset.drawn = Number(document.body.dataset.drawn ?? 0) + 1;
}

function environmentTitle() {
  if (!view.page) return "purejaxppo";
  const runs = tickedRuns();
  return runs.length > 1 ? envName() : runs[0].name;
}

function drawNotices({ isEmpty, noneIsTicked }) {
  const reasons = isDashboard() && isEmpty ? whyEmpty() : [];
  if (noneIsTicked) reasons.push(words("noTicks"));
  say($("#empty"), reasons);
  say($("#command"), view.content.environments.length ? "" : view.content.command);

  const notices = isDashboard() && !isEmpty ? liveNotices() : [];
  if (view.page) notices.push(...view.page.notices);
  say($("#notice"), notices);
}

// Draw every section of one environment's tab, and return a promise for each chart.
function drawEnvironment() {
  const groups = drawnGroups();
  drawControls();
  drawRuns();
  drawReplay();
  drawRanking(groups);
  return [
    drawCurves(groups),
    ...drawSensitivity(),
    ...drawHeatMaps(),
    ...drawOdds(),
    ...drawPopulation(),
    ...drawDiagnostics(groups),
  ];
}

function drawTabs() {
  const { environments, hasTasks } = view.content;
  $("nav").hidden = isDashboard() ? !environments.length : !hasTasks;
  const tabs = [];
  for (const { name, runs } of environments) {
    const isOpen = !state.across && name === envName();
    const tab = tabButton(name, isOpen, { "data-key": `in ${name}`, "data-env": name });
    const hasNewRun = live.seen && runs.some((run) => !live.seen.has(run));
    if (hasNewRun) tab.append(" ", element("mark", {}, words("newRun")));
    tabs.push(tab);
  }
  if (hasTasks || state.across) {
    tabs.push(tabButton(words("across"), state.across, { "data-key": "tasks", id: "across" }));
  }
  fill($("nav"), ...tabs);
}

function tabButton(text, isOpen, attributes) {
  const current = isOpen ? "page" : false;
  return element("button", { type: "button", "aria-current": current, ...attributes }, text);
}

addEventListener("change", ({ target }) => {
  if ("group" in target.dataset) {
    drawOnly(toggled(drawnKeys(), target.dataset.group, target.checked));
  } else if ("run" in target.dataset) {
    tickRuns([target.dataset.run], target.checked);
  } else {
    choose({ [target.name]: valueOfControl(target) });
  }
});

// A control's value, in the type that the state has for it.
function valueOfControl(control) {
  const type = typeof DEFAULTS[control.name];
  if (type === "boolean") return control.checked;
  if (type === "number") return Number(control.value);
  return control.value;
}

// What each button does, by its id.
const ACTIONS = {
  "show-best": () => drawOnly(null),
  "show-none": () => drawOnly([]),
  "all-runs": () => tickRuns(pickerRuns(), true),
  "no-runs": () => tickRuns(pickerRuns(), false),
  across: () => chooseAnew({ across: true }),
};

addEventListener("click", ({ target }) => {
  const button = target.closest?.("button");
  if (!button) return;
  const { save, mute, env } = button.dataset;
  if (save) button.closest("figure").files[save]();
  else if (mute) choose({ muted: toggled(state.muted, mute) });
  else if (env) chooseAnew({ env, across: false });
  else if (button.id in ACTIONS) ACTIONS[button.id]();
});

addEventListener("hashchange", () => {
  state = stateInAddress();
  choose({});
});

// Note that a button of the mouse is down, so that a dashboard doesn't redraw in mid-click. A list
// that opens swallows the release, so a press on one doesn't count.
function notePointerDown(event) {
  live.isPointerDown = event.button === 0 && event.target.tagName !== "SELECT";
}
addEventListener("pointerdown", notePointerDown, { capture: true });
for (const name of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(name, () => {
    live.isPointerDown = false;
  });
}

// A report holds its content, whereas a dashboard has to ask for it.
view.content = JSON.parse($("#content").textContent);
if (view.content) draw();
else pollForever();
