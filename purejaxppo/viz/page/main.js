// Drawing the whole page from the content and the state, and changing the state.

async function draw() {
  if (!view.content) return;
  const { pages, tasks, folder } = view.content;
  if (state.across && !tasks && !folder) remember({ across: false });
  view.page = state.across ? null : pages.find(({ name }) => name === envName());
  const isUnticked = view.page && !tickedRuns().length;
  if (isUnticked) view.page = null;
  const hasTasks = state.across && Boolean(tasks), isEmpty = !view.page && !hasTasks;
  $("#environment").hidden = !view.page;
  $("#tasks").hidden = !hasTasks;
  drawPicker();
  drawTabs();
  say($("#empty"), folder && isEmpty && liveSentences(true), isUnticked && words("noTicks"));
  say($("#command"), !view.content.environments.length && view.content.command);
  say($("#notice"), folder && !isEmpty && liveSentences(false), view.page?.notices ?? []);
  const runs = view.page ? tickedRuns() : [];
  const title = hasTasks ? words("across") : runs.length > 1 ? envName() : runs[0]?.name ?? "purejaxppo";
  fill($("#title"), (document.title = title));
  await Promise.all(view.page ? drawEnvironment() : hasTasks ? drawTasks() : []);
  if (folder) remember(); // the curves' colours
  document.body.dataset.drawn = Number(document.body.dataset.drawn ?? 0) + 1;
}

function drawEnvironment() {
  const groups = drawnGroups();
  drawControls();
  drawRuns();
  drawReplay();
  drawRanking(groups);
  return [drawCurves(groups), drawSensitivity(), drawHeatMaps(), drawOdds(), drawPopulation(), drawDiagnostics(groups)].flat();
}

function drawTabs() {
  const { environments, hasTasks, folder } = view.content;
  const tab = (attributes, isCurrent, ...text) => element("button", { type: "button", "aria-current": isCurrent && "page", ...attributes }, ...text);
  const news = (runs) => (live.seen && runs.some((name) => !live.seen.has(name)) ? [" ", element("mark", {}, words("newRun"))] : []);
  $("nav").hidden = folder ? !environments.length : !hasTasks;
  fill(
    $("nav"),
    ...environments.map(({ name, runs }) =>
      tab({ "data-key": `in ${name}`, "data-env": name }, !state.across && name === envName(), name, ...news(runs))),
    ...(hasTasks || state.across ? [tab({ "data-key": "tasks", id: "across" }, state.across, words("across"))] : []),
  );
}

addEventListener("change", ({ target }) => {
  const { name, value, checked, dataset } = target;
  if ("group" in dataset) drawOnly(toggled(drawnKeys(), dataset.group, checked));
  else if ("run" in dataset) tickRuns([dataset.run], checked);
  else choose({ [name]: { boolean: checked, number: Number(value), string: value }[typeof DEFAULTS[name]] });
});

const ACTIONS = {
  "show-best": () => drawOnly(null),
  "show-none": () => drawOnly([]),
  "all-runs": () => tickRuns(pickedRuns(), true),
  "no-runs": () => tickRuns(pickedRuns(), false),
  across: () => chooseAnew({ across: true }),
};

addEventListener("click", ({ target }) => {
  const button = target.closest?.("button");
  if (!button) return;
  if (button.dataset.save) button.closest("figure").files[button.dataset.save]();
  else if (button.dataset.mute) choose({ muted: toggled(state.muted, button.dataset.mute) });
  else if (button.dataset.env) chooseAnew({ env: button.dataset.env, across: false });
  else ACTIONS[button.id]?.();
});

addEventListener("hashchange", () => choose((state = stateInAddress())));
addEventListener("pointerdown", (event) => { live.isPointerDown = event.button === 0 && event.target.tagName !== "SELECT"; }, true);
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => { live.isPointerDown = false; });

view.content = JSON.parse($("#content").textContent);
if (view.content) draw();
else follow();
