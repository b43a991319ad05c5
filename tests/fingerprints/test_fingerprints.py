"""What makes another task or another method, and what doesn't. Nothing here compiles."""

import itertools
import json
import linecache
import shutil

import flax.linen as nn
import gymnasium
import jax
import numpy as np
import optax
import pytest

import purejaxppo as pj
from purejaxppo.environments.fingerprint import environment_fingerprint
from purejaxppo.environments.registry import adapt, vectorise
from purejaxppo.fingerprints import differences
from purejaxppo.fingerprints.settings import setting_fingerprint

SHOP = """
from pathlib import Path
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
import purejaxppo as pj
from taxes import after_tax

HERE = Path(__file__).parent
PRICES = np.loadtxt(HERE / "prices.csv")
OTHER = 1

class Shop:
    observation_space = spaces.Box(0.0, 9.0, (1,))
    action_space = spaces.Discrete(2)
    max_steps = 5
    default_params = {"fee": 0.5}

    def __init__(self):
        self.bonus, self.home, self.token = 3.0, str(HERE), "secret"

    def reset(self, key, params):
        return 0, jnp.zeros(1)

    def step(self, key, day, action, params):
        reward = after_tax(jnp.asarray(PRICES)[day] * action) - params["fee"]
        reward += jnp.where(day == 999, self.bonus, 0) + np.loadtxt(HERE / "late.csv")
        return day + 1, pj.TimeStep(jnp.zeros(1), reward, False)

    def render(self, state, params):
        return np.zeros((4, 4, 3))
"""
ON_HOST = """
import time
from pathlib import Path
import gymnasium
import numpy as np
import pandas as pd

class Shop(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0.0, 9.0, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.prices = pd.read_csv(Path(__file__).parent / "prices.csv", header=None)
        self.born, self.luck, self.steps, self.bonus = time.time_ns(), np.random.rand(), 0, 3.0

    def reset(self, seed=None, options=None):
        self.day = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.day, self.steps = self.day + 1, self.steps + 1
        return np.zeros(1, np.float32), self.prices[0][self.day] * action, self.day == 4, False, {}
"""


def of_env(env):
    found = environment_fingerprint(vectorise(adapt(env)))
    return json.loads(json.dumps(found, allow_nan=False))


def project(folder, source=SHOP, file="shop.py", old="", new=""):
    folder.mkdir()
    files = {"shop.py": source, "taxes.py": "def after_tax(x):\n    return 0.9 * x\n"}
    files |= {"prices.csv": "".join(f"{100 + i}\n" for i in range(1000)), "late.csv": "7\n"}
    assert old in files[file]
    files[file] = files[file].replace(old, new, 1)
    for name, text in files.items():
        (folder / name).write_text(text)
    return f"{folder / 'shop.py'}:Shop"


def under_another_jax(fingerprint):
    """Its program would then be another."""
    return fingerprint | {"program": fingerprint["program"] | {"operations": "other"}}


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("shop.py", '- params["fee"]', '- params["fee"] + 1', ["the code of Shop.step"]),
        (
            "shop.py",
            "3.0, str",
            "4.0, str",
            ["the code of Shop.__init__", "Shop.bonus (3.0, then 4.0)"],
        ),
        ("taxes.py", "0.9", "0.8", ["the code of after_tax"]),
        ("prices.csv", "1099", "1099.001", ["PRICES"]),
        ("shop.py", "max_steps = 5", "max_steps = 6", ["max_steps (5, then 6)"]),
        ("shop.py", "0.5}", "0.25}", ["the default of env_params.fee (0.5, then 0.25)"]),
        ("shop.py", "9.0", "8.0", ["the observation space"]),
        ("shop.py", "class Shop:", '# A comment.\n\n\nclass Shop:\n    """Words."""', []),
        ("shop.py", "OTHER = 1", "OTHER = 2", []),
        ("shop.py", "(4, 4, 3)", "(8, 8, 3)", []),
    ],
)
def test_an_edit_makes_another_task_if_it_changes_what_is_computed(
    tmp_path, file, old, new, expected
):
    first = of_env(project(tmp_path / "a"))
    second = of_env(project(tmp_path / "moved", SHOP, file, old, new))
    assert differences(first, second) == expected
    found = differences(under_another_jax(first), second)
    assert set(expected) <= set(found) and bool(found) == bool(expected)
    assert "secret" not in json.dumps(first)


def test_data_that_only_a_trace_reads_counts_and_a_tidier_source_does_not(tmp_path):
    first = of_env(project(tmp_path / "a"))
    late = of_env(project(tmp_path / "b", SHOP, "late.csv", "7", "8"))
    assert differences(first, late) == ["the data that it reads"]
    assert not differences(first, of_env(project(tmp_path / "c", SHOP.replace("day", "time"))))


def test_on_the_host_data_counts_and_state_does_not(tmp_path):
    first = of_env(project(tmp_path / "a", ON_HOST))
    assert not differences(first, of_env(project(tmp_path / "b", ON_HOST)))
    dearer = of_env(project(tmp_path / "c", ON_HOST, "prices.csv", "1099", "1100"))
    assert differences(first, dearer) == ["Shop.prices"]

    instance = pj.make(project(tmp_path / "d", ON_HOST)).build()
    used_once, used_twice = of_env(instance), of_env(instance)
    assert not differences(used_once, used_twice)
    instance.bonus = 4.0
    assert differences(used_once, of_env(instance)) == ["Shop.bonus (3.0, then 4.0)"]


def test_a_gear_in_a_model_makes_another_task_and_a_comment_there_does_not(tmp_path):
    pytest.importorskip("mujoco")
    stock = gymnasium.make("InvertedPendulum-v5").unwrapped.fullpath
    found = []
    for i, (old, new) in enumerate(
        [("", ""), ("<actuator>", "<!-- x --><actuator>"), ('gear="100"', 'gear="99"')]
    ):
        xml = tmp_path / f"{i}.xml"
        shutil.copy(stock, xml)
        xml.write_text(xml.read_text().replace(old, new))
        found.append(of_env(pj.make("gymnasium/InvertedPendulum-v5", xml_file=str(xml))))
    assert not differences(found[0], found[1])
    assert differences(found[0], found[2]) == ["InvertedPendulumEnv.model"]


def test_a_librarys_environment_goes_by_its_id_until_it_is_changed():
    by_id, made = of_env("MountainCar-v0"), pj.make("gymnax/MountainCar-v0")
    assert by_id["name"] == "MountainCar-v0"
    assert not differences(by_id, of_env(made))
    assert differences(by_id, of_env(pj.make("Acrobot-v1")))
    assert differences(by_id, of_env(pj.make("MountainCar-v0", force=0.002)))
    cartpole = pj.make("CartPole-v1")
    cartpole.unwrapped.obs_shape = (4, 1)
    assert differences(of_env("CartPole-v1"), of_env(cartpole))


CELL = """
import jax.numpy as jnp
SCALE = {}
def make(weight):
    return lambda terms, hyper: {}jnp.abs(terms.ratio) * weight * SCALE{}
objective = make({})
"""
CELL_NUMBERS = itertools.count()


def objective_of(*blanks, has_source):
    text, name, variables = CELL.format(*blanks), f"<cell {next(CELL_NUMBERS)}>", {}
    if has_source:  # as IPython keeps it
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), variables)
    return setting_fingerprint(variables["objective"])


@pytest.mark.parametrize("has_source", [True, False])
def test_a_cells_function_goes_by_its_code_and_the_values_that_it_reads(has_source):
    first = objective_of(1, "", "", 2, has_source=has_source)
    for blanks, expected in [
        ((1, "", "  # a comment", 2), []),
        ((1, "-", "", 2), ["the code of <lambda>"]),
        ((5, "", "", 2), ["SCALE (1, then 5)"]),
        ((1, "", "", 3), ["weight (2, then 3)"]),
    ]:
        assert differences(first, objective_of(*blanks, has_source=has_source)) == expected


def test_a_module_goes_by_its_fields_and_a_librarys_function_by_its_numbers():
    class Wide(nn.Module):
        width: int

        @nn.compact
        def __call__(self, x):
            return nn.Dense(self.width)(x)

    for build in Wide, nn.Dense, lambda n: optax.cosine_decay_schedule(n / 10, 1):
        first, same, other = (setting_fingerprint(build(n)) for n in (4, 4, 5))
        assert not differences(first, same)
        assert differences(first, other)
    assert differences(*map(setting_fingerprint, (jax.nn.relu, jax.nn.silu)))
    assert not differences(*map(setting_fingerprint, (jax.nn.relu, "jax.nn:relu")))


def test_rounding_in_jaxs_arrays_is_no_difference_but_one_changed_value_is():
    table = np.random.default_rng(0).normal(size=10_000).astype(np.float32)
    changed = table.copy()
    changed[1234] += 0.01
    first, rounded, other = (
        setting_fingerprint(jax.device_put(x))
        for x in (table, np.nextafter(table, table * table[::-1]), changed)
    )
    assert not differences(first, rounded)
    assert differences(first, other)
