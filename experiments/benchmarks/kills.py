"""Kill runs and a study at random moments, and compare each with one left alone.

python -m experiments.benchmarks.kills
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
import psutil

import purejaxppo as pj
from experiments.benchmarks.hardware import RESULTS, record
from purejaxppo.runs.directory import RunDirectory

# With evaluation, logs, and a checkpoint after every chunk, kills meet each kind of write.
_WRITES = "--eval-every 25 --tensorboard --checkpoint-seconds 0"
COMMANDS = {
    "plain": f"train Pendulum-v1 --seeds 2 --sweep epochs=1,2 --total-steps 1e6 {_WRITES}",
    "recurrent": f"train CartPole-v1 --seeds 2 --memory gru --total-steps 3e5 {_WRITES}",
    "agents": f"train jaxmarl/MPE_simple_speaker_listener_v4 --seeds 2 --total-steps 6e5 {_WRITES}",
    "pbt": f"train CartPole-v1 --samples 4 --sweep lr=log:1e-5..1e-3 --pbt-every 5 {_WRITES}",
    "workers": f"train {__spec__.name}:workers --num-envs 2 --total-steps 1e4 --eval-episodes 0 "
    "--checkpoint-seconds 0",
    "study": "tune Pendulum-v1 --trials 24 --batch 4 --seeds 1 --check-seeds 2 --total-steps 2e5",
}
_START_UP_SECONDS = 5
_STATUS_OF_A_MESSAGE = 2


def workers() -> gymnasium.vector.VectorEnv:
    return gymnasium.make_vec("CartPole-v1", 2, "async")


def start(command: str, folder: Path) -> "subprocess.Popen[bytes]":
    is_begun = (folder / "run.json").exists() or (folder / "study.json").exists()
    arguments = ["resume", folder] if is_begun else [*command.split(), "--out", folder]
    line: list[Any] = [sys.executable, "-m", "purejaxppo", *arguments]
    return subprocess.Popen(line, stdout=subprocess.DEVNULL, start_new_session=True)


def progress(folder: Path) -> int:
    """A number that grows whenever work is saved."""
    if (folder / "trials.jsonl").exists():
        return (folder / "trials.jsonl").stat().st_size
    if not (folder / "run.json").exists():
        return 0
    return sum(member["steps"] for member in RunDirectory(folder).summary["members"])


def kill_once(command: str, folder: Path, chance: random.Random) -> signal.Signals | None:
    """One kill in four falls in start-up, and the rest soon after a save. None if it finished."""
    before, process = progress(folder), start(command, folder)
    in_start_up = chance.random() < 0.25
    while not in_start_up and progress(folder) <= before and process.poll() is None:
        time.sleep(0.05)
    time.sleep(chance.uniform(0, _START_UP_SECONDS if in_start_up else 1))
    number = chance.choices([signal.SIGKILL, signal.SIGTERM, signal.SIGINT], [4, 1, 1])[0]
    statuses = [0, -number, 128 + number]
    if process.poll() is None:
        children = [] if in_start_up else psutil.Process(process.pid).children()
        if children and number == signal.SIGKILL and chance.random() < 0.5:
            children[-1].kill()
            statuses.append(_STATUS_OF_A_MESSAGE)
        else:
            os.killpg(process.pid, number)  # as a terminal or a scheduler does
    if process.wait() not in statuses:
        sys.exit(f"{folder} ended by itself, with status {process.returncode}.")
    return number if process.returncode else None


def finish(command: str, folder: Path) -> None:
    if status := start(command, folder).wait():
        sys.exit(f"{folder} ended with status {status}.")


def final_arrays(run: pj.Run) -> list[Any]:
    checkpoints = RunDirectory(run.path).checkpoints
    saved = [checkpoints.require([member]).arrays for member in run.summary.member]
    return [{name: x for name, x in each.items() if name != "host.seconds"} for each in saved]


def assert_equal(calm: Path, killed: Path) -> None:
    if (calm / "study.json").exists():
        wanted, got = (json.loads((each / "summary.json").read_text()) for each in (calm, killed))
        np.testing.assert_equal([got["trials"], got["best"]], [wanted["trials"], wanted["best"]])
        [calm], [killed] = calm.glob("check-*"), killed.glob("check-*")
    first, second = pj.load(calm), pj.load(killed)
    pd.testing.assert_frame_equal(first.metrics, second.metrics, check_exact=True)
    pd.testing.assert_frame_equal(first.summary, second.summary, check_exact=True)
    np.testing.assert_equal(final_arrays(first), final_arrays(second))


def try_kind(kind: str, kills: int, scratch: Path) -> dict[str, Any]:
    """Whenever a killed copy finishes, it is compared, and a new one takes the remaining kills."""
    command, chance, sent = COMMANDS[kind], random.Random(kind), Counter[str]()
    finish(command, calm := scratch / "calm")
    for copies in count(1):
        folder = scratch / f"killed-{copies}"
        while sent.total() < kills and (number := kill_once(command, folder, chance)):
            sent[number.name] += 1
        finish(command, folder)
        if kind == "workers":  # a simulator's state isn't saved, so its episodes begin anew
            pd.testing.assert_series_equal(pj.load(calm).metrics.step, pj.load(folder).metrics.step)
        else:
            assert_equal(calm, folder)
        if sent.total() == kills:
            break
    return {"command": command, "signals": dict(sent), "equal_copies": copies}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--kills", type=int, default=40, help="for each kind")
    parser.add_argument("--out", type=Path, default=RESULTS)
    given = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or children might ignore Ctrl-C
    for kind in given.kinds:
        with tempfile.TemporaryDirectory() as folder:
            result = try_kind(kind, given.kills, Path(folder))
        record("kills", kind, result, given.out)
        print(kind, result, flush=True)


if __name__ == "__main__":
    main()
