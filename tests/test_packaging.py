import os
import subprocess
import sys
import zipfile

from helpers import ROOT, command

from purejaxppo import __version__
from purejaxppo.presets import PRESETS


def test_the_wheel_holds_one_name_and_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [path] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        wheel.extractall(tmp_path / "site")
    top_level = {name.split("/")[0] for name in names}
    assert top_level == {"purejaxppo", f"purejaxppo-{__version__}.dist-info"}
    assert all(f"purejaxppo/presets/{name}.toml" in names for name in PRESETS)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = [sys.executable, "-c", "import purejaxppo; print(purejaxppo.__file__)"]
    assert subprocess.check_output(where, text=True, **elsewhere).startswith(str(tmp_path))
    assert "eval_return" in command("train", "cartpole", "--total-steps", 1024, **elsewhere).stdout
