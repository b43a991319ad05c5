import json
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, command, without_xla_flags

from purejaxppo import __version__
from purejaxppo.experiment.presets import PRESETS


@pytest.mark.optimised
def test_the_wheel_holds_one_name_and_solves_cartpole_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [path] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        wheel.extractall(tmp_path / "site")
    top_level = {name.split("/")[0] for name in names}
    assert top_level == {"purejaxppo", f"purejaxppo-{__version__}.dist-info"}
    assert all(f"purejaxppo/experiment/presets/{name}.toml" in names for name in PRESETS)

    elsewhere = {"cwd": tmp_path, "env": without_xla_flags(PYTHONPATH=str(tmp_path / "site"))}
    where = [sys.executable, "-c", "import purejaxppo; print(purejaxppo.__file__)"]
    assert subprocess.check_output(where, text=True, **elsewhere).startswith(str(tmp_path))
    trained = json.loads(command("train", "cartpole", "--seeds", 8, "--json", **elsewhere).stdout)
    # About one seed in 70 falls short, and which one depends on the processor and on jax.
    assert sum(member["eval_return"] >= 475 for member in trained["members"]) >= 6
