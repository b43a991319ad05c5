"""Whatever is added to a folder, each earlier answer is still there, and each verdict is true."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from folders import TASKS, scored

import purejaxppo as pj

OBJECTIVES = ["clip", "dpo", "spo"]
ITERATIONS = 4
CLAIM = r"“[^”]+” \(([\d.]+)\) (beats|leads) “[^”]+” \(([\d.]+)\)"


class Folder:
    """A random study, laid out in one of the ways that people file theirs."""

    def __init__(self, path, seed):
        self.path, self.rng, self.tables = path, np.random.default_rng(seed), []
        self.tasks = TASKS[: self.rng.integers(2, 4)]
        self.objectives = OBJECTIVES[: self.rng.integers(2, 4)]
        self.layout = seed % 3
        self.write("study", self.tasks, ITERATIONS)

    def run(self, name, size, iterations, **settings):
        seeds = settings.setdefault("seeds", 3)
        means = np.repeat(self.rng.uniform(100, 200, size), seeds)
        scores = self.rng.normal(means, self.rng.choice([1, 20]))
        scored(self.path / name, scores, iterations, **settings)

    def write(self, name, tasks, iterations, **settings):
        sweep, size = {"objective": self.objectives}, len(self.objectives)
        if self.layout == 0:
            self.run(name, size * len(tasks), iterations, sweep={"env": tasks} | sweep, **settings)
            return
        for task in tasks:
            if self.layout == 1:
                self.run(f"{name}-{task}", size, iterations, env=task, sweep=sweep, **settings)
                continue
            for each in self.objectives:
                self.run(
                    f"{each}/{name}-{task}", 1, iterations, env=task, objective=each, **settings
                )

    def some_tasks(self):
        return self.tasks[: self.rng.integers(1, len(self.tasks) + 1)]

    def add_a_short_trial(self):
        self.write("debug", self.some_tasks(), 1, seeds=int(self.rng.integers(1, 4)))

    def add_a_longer_run(self):
        self.write("longer", self.some_tasks(), 2 * ITERATIONS)

    def add_a_repeat(self):
        self.write("again", self.some_tasks(), ITERATIONS, seed=10)

    def add_a_stopped_run(self):
        self.run("stopped", 1, 2, env=self.tasks[0], total_steps=1024 * ITERATIONS)

    def add_an_outside_method(self, ends=(5000, 5000, 5000)):
        rows = [
            (f"Theirs {len(self.tables)}", task, seed, step, self.rng.uniform(100, 200))
            for task in self.some_tasks()
            for seed, end in enumerate(ends)
            for step in range(500, end + 1, 500)
        ]
        self.tables.append(pd.DataFrame(rows, columns=["method", "task", "seed", "step", "score"]))

    def add_a_ragged_seed(self):
        self.add_an_outside_method(ends=(5000, 1500, 5000))

    def rename_a_run(self):
        runs = sorted(path.parent for path in self.path.rglob("run.json"))
        run = runs[self.rng.integers(len(runs))]
        shutil.move(run, run.with_name(str(self.rng.choice(["aaa", "zzz"]))))

    def answers(self):
        """Each ranking and each study across tasks, as the set of its rows' numbers."""
        found = []
        for by in None, "objective":
            baselines = dict.fromkeys(TASKS, (0, 200))
            results = pj.compare([self.path, *self.tables], by=by, baselines=baselines)
            for name, score in ("ranking", "mean"), ("aggregates", "iqm"):
                table = results.table(name)
                if name == "aggregates":
                    tasks = results.table("tasks")
                    keys = [key for key in ("study", "method") if key in tasks]
                    caption = table.attrs["caption"]
                    table = table.join(tasks.groupby(keys).seeds.min(), on=keys)
                    table.attrs["caption"] = caption
                table["study"] = table.get("study", "") + table.get("environment", "")
                blocks = [block for _, block in table.groupby("study")]
                check_verdicts(table.attrs["caption"], blocks, score)
                for block in blocks:
                    if " to " in block.study.iloc[0]:  # it only mixes two others' runs
                        continue
                    numbers = block[[score, f"{score}_low"]].fillna(0).round(6)
                    found.append((by, name, set(numbers.itertuples(index=False))))
                    assert name != "ranking" or block.steps.nunique() == 1
        return found


def check_verdicts(caption, blocks, score):
    claims = re.findall(CLAIM, caption)
    assert len(claims) == sum(len(block) > 1 for block in blocks)
    for first, verb, _ in claims:
        error = 0.51 * 10.0 ** -len(first.partition(".")[2])
        fits = []
        for block in blocks:
            assert block[score].is_monotonic_decreasing
            ranked = block[block.seeds > 1]
            best, *others = (ranked if len(ranked) > 1 else block).to_dict("records")
            highs = [x[f"{score}_high"] for x in others if not np.isnan(x[f"{score}_high"])]
            is_clear = bool(highs) and best[f"{score}_low"] > max(highs)
            fits.append(abs(best[score] - float(first)) <= error and is_clear == (verb == "beats"))
        assert any(fits), caption


@pytest.mark.parametrize("seed", range(3))
def test_no_addition_takes_an_answer_away(tmp_path, seed):
    folder = Folder(tmp_path, seed)
    changes = [name for name in dir(Folder) if name.startswith(("add_", "rename_"))]
    before = folder.answers()
    for change in folder.rng.permutation(changes):
        getattr(folder, change)()
        after = folder.answers()
        # Separate runs that differ only in their seeds are one method, and that is said.
        is_pooled = change == "add_a_repeat" and folder.layout == 2
        if is_pooled:
            assert "again" in "".join(pj.compare(tmp_path, by="objective").table().runs)
            before = [each for each in before if each[:2] == (None, "ranking")]
        for by, name, rows in before:
            later = [each[2] for each in after if each[:2] == (by, name)]
            assert any(rows <= each for each in later), (change, by, name)
        before = after
