"""What a result was measured on, and where it is kept."""

import json
import platform
import re
import resource
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import jax
from filelock import FileLock

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "experiments/results"


def peak_megabytes(usage: Any = None) -> int:
    """Of this process, or from a child's resource usage."""
    peak = (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss
    return round(peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


@cache
def describe_hardware() -> dict[str, Any]:
    return in_own_process("experiments.benchmarks.hardware", "describe_here")


def in_own_process(module: str, function: str) -> Any:
    """A TPU admits one process, so the one that starts the contenders must never open it."""
    script = f"import json, {module} as m; print(json.dumps(m.{function}()))"
    return json.loads(
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).splitlines()[-1]
    )


def describe_here() -> dict[str, Any]:
    from purejaxppo.kernels.hardware import count_cores  # kept out of the peers' processes

    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "processor": model[1] if model else platform.machine(),
        "avx512": cpuinfo.exists() and "avx512f" in cpuinfo.read_text(),
        "cores": count_cores(),
        "jax": jax.__version__,
        "python": platform.python_version(),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"] or "default",
    }


def record(
    kind: str, name: str, result: dict[str, Any], folder: Path, by_jax_version: bool = False
) -> None:
    """Set one entry of this device's file, such as `scores-cpu.json`, and keep the others."""
    hardware = describe_here() if "purejaxppo.trainer" in sys.modules else describe_hardware()
    device = hardware["device"].lower().replace(" ", "-")
    version = f"-jax{'.'.join(jax.__version__.split('.')[:2])}" if by_jax_version else ""
    save_result(folder / f"{kind}-{device}{version}.json", name, result | {"hardware": hardware})


@FileLock(Path(tempfile.gettempdir(), "purejaxppo-results.lock"))  # the checks run side by side
def save_result(path: Path, name: str, result: dict[str, Any]) -> None:
    results = json.loads(path.read_text()) if path.exists() else {}
    results[name] = result
    path.parent.mkdir(parents=True, exist_ok=True)
    # A list of numbers stays on one line.
    text = re.sub(
        r"\[[^\[\]{}]*\]", lambda x: " ".join(x[0].split()), json.dumps(results, indent=1)
    )
    path.write_text(text + "\n")
