"""Disk and memory follow the data, and sizes that can't fit are refused by name."""

import shutil
import tracemalloc
import zipfile
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from helpers import assert_same_run, final_state, stop_at, tiny
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import purejaxppo as pj
from purejaxppo.experiment.groups import Trainers
from purejaxppo.experiment.plan import plan
from purejaxppo.kernels import hardware
from purejaxppo.runner import machine, pieces, transfer
from purejaxppo.runner.programs import Programs
from purejaxppo.runs import archive
from purejaxppo.runs.checkpoints import Checkpoint, Checkpoints
from purejaxppo.runs.large_arrays import as_large
from purejaxppo.search.rounds import Rounds

WIDE = f"{__file__}:Wide"
OBS = "state.learners.agent.algorithm.buffer.experience.obs"
# A member's buffer takes 10 MB, and four iterations fill 0.1 MB of it.
SAC = {"algorithm": "sac", "buffer_size": 12_000, "batch_size": 8, "learning_starts": 0}
SAC |= {"num_envs": 4, "rollout_steps": 8, "updates_per_step": 1, "hidden": [4], "seeds": 3}
SAC |= {"total_steps": 128, "eval_episodes": 2, "kernels": "plain"}


class Wide:
    observation_space = gym.Box(-np.inf, np.inf, (100,))
    action_space = gym.Box(-1, 1, (1,))
    max_steps = 5
    default_params = None

    def reset(self, key, params):
        return jnp.zeros(()), jax.random.uniform(key, (100,), minval=1, maxval=2)

    def step(self, key, state, action, params):
        return state, pj.TimeStep(self.reset(key, params)[1], action[0], jnp.array(False))


def megabytes(path):
    return sum(file.stat().st_size for file in path.rglob("*.npz")) / 1e6


@pytest.fixture(scope="module")
def whole():
    return pj.run(WIDE, **SAC, eval_every=2, keep_every=2)


@pytest.fixture
def entries_read(monkeypatch):
    """The names of the zip files' entries, as often as each is opened for reading."""
    names, open_entry = [], zipfile.ZipFile.open

    def spy(self, name, mode="r", *rest, **more):
        if mode == "r":
            names.append((self.filename, name))
        return open_entry(self, name, mode, *rest, **more)

    monkeypatch.setattr(zipfile.ZipFile, "open", spy)
    return names


def test_a_checkpoint_holds_what_is_filled(whole):
    assert megabytes(whole.path / "checkpoints") < 1  # of 29
    assert megabytes(whole.path / "policies") < 0.1
    obs = final_state(whole)[OBS]
    assert obs.shape == (3, 1, 12_000, 100)
    assert (obs[:, :, :128] >= 1).all()
    assert not obs[:, :, 128:].any()


def test_resuming_is_exact_and_reads_no_more_than_it_must(whole, single_steps, entries_read):
    half = pj.run(WIDE, **SAC, eval_every=2, keep_every=2, callback=stop_at(64))
    entries_read.clear()
    resumed = pj.resume(half.path)
    of_start = [name for file, name in entries_read if file.endswith("/2/arrays.npz")]
    # Once to choose the checkpoint, before compiling, and once to fill the devices.
    assert of_start.count(f"{OBS}/0/0.npy") == 2
    assert_same_run(resumed, whole)


def test_a_population_saves_the_buffers_that_its_members_copied(whole):
    run = pj.run(WIDE, **SAC, pbt_every=2)
    assert megabytes(run.path / "checkpoints") < 1
    parents = run.metrics.query("step == 96").pbt_parent.tolist()
    assert parents != [0, 1, 2]
    before_the_round = final_state(whole)[OBS][parents, :, :64]
    np.testing.assert_array_equal(final_state(run)[OBS][:, :, :64], before_the_round)


def test_only_the_wanted_arrays_are_read_and_checked(whole, tmp_path, entries_read):
    folder = shutil.copytree(whole.path / "checkpoints", tmp_path / "checkpoints")
    file, obs = folder / "0/4/arrays.npz", final_state(whole)[OBS][1, 0, 5]
    file.write_bytes(file.read_bytes().replace(obs.tobytes(), bytes(obs.nbytes)))
    entries_read.clear()
    found = Checkpoints(folder).require([1], lambda name: name == "state.iteration")
    np.testing.assert_equal(found, (4, {"state.iteration": [4]}))
    assert [name for _, name in entries_read] == ["index.json", "state.iteration.npy"]
    with pytest.warns(RuntimeWarning, match="0/4 is damaged.*Bad CRC"):
        assert Checkpoints(folder).load([1]) is None


def test_any_changed_byte_is_noticed_or_harmless(tmp_path):
    arrays = {"small": np.arange(2.0)[None], "large": as_large(np.array([[3, 1, 1]], np.int8))}
    Checkpoints(tmp_path).save([0], Checkpoint(1, arrays))
    file = tmp_path / "0/1/arrays.npz"
    sound = file.read_bytes()
    for at in range(len(sound)):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        try:
            opened = archive.Archive(file)
            found = {name: np.asarray(opened.read(name)).tolist() for name in opened.names}
        except archive.Damaged:
            continue
        assert found == {"small": [[0, 1]], "large": [[3, 1, 1]]}


@pytest.mark.parametrize(
    ("shape", "filled", "empty", "dtype"),
    [
        ((1, 9001, 7), np.s_[:, :, :100], 0, np.float32),
        ((8, 1001, 7), np.s_[:, :, :12], -np.inf, np.float32),  # a buffer for each environment
        ((300, 30, 7), np.s_[:, :, :1], np.nan, jnp.bfloat16),
        ((60_001,), np.s_[:, -500:], -0.0, np.float32),
        ((60_001,), np.s_[:, 20_000:20_500], True, bool),
    ],
)
def test_any_buffer_comes_back_bit_for_bit(shape, filled, empty, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_BYTES", 12_000)
    array = np.full((4, *shape), empty, dtype)
    array[filled] = np.random.default_rng(0).integers(0, 3, array[filled].shape)
    array[3] = array[2]  # three members on two devices leave a spare slot
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("members",)), PartitionSpec("members"))
    large = pieces.reader(jax.device_put(array, sharding), members=3)
    Checkpoints(tmp_path).save([0, 1, 2], Checkpoint(1, {"buffer": large}))
    assert megabytes(tmp_path) < 0.25 * array[:3].nbytes / 1e6
    like = {"buffer": jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)}
    placed = transfer.place(Checkpoints(tmp_path).require([0, 1, 2]).arrays, like)
    assert np.asarray(placed["buffer"]).tobytes() == array.tobytes()


def test_a_full_buffer_passes_through_the_host_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_BYTES", 100_000)
    array = jnp.asarray(np.random.default_rng(0).random((1, 20_000, 100), np.float32))
    like = {"buffer": jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)}
    for iteration in (1, 2):  # the first compiles
        tracemalloc.start()
        Checkpoints(tmp_path).save([0], Checkpoint(iteration, {"buffer": pieces.reader(array, 1)}))
        placed = transfer.place(Checkpoints(tmp_path).require([0]).arrays, like)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < array.nbytes / 8
    np.testing.assert_array_equal(placed["buffer"], array)


def test_a_trial_keeps_its_buffer_beside_a_new_one_that_starts_empty(whole, tmp_path):
    player = Rounds(plan(WIDE, SAC), 2)
    old, new = (player.new_trial(number, {}, tmp_path / str(number)) for number in (0, 1))
    player.play([old, player.new_trial(2, {}, tmp_path / "2")])
    player.play([new, old])
    assert megabytes(tmp_path) < 3
    for seed in range(3):
        first, second = new.saved(seed)[OBS][0][0], old.saved(seed)[OBS][0][0]
        np.testing.assert_array_equal(second[:64], final_state(whole)[OBS][seed, 0, :64])
        assert (first.any(1).sum(), second.any(1).sum()) == (32, 64)


def test_evaluation_needs_no_room_for_a_buffer(whole):
    found = pj.load(whole.path, max_memory_gb=0.001).evaluate(episodes=2, seed=0)
    assert found.eval_return.tolist() == whole.summary.eval_return.tolist()


@pytest.fixture
def no_compiling(monkeypatch):
    """Each program seems to need no memory of its own."""

    def pretend(self):
        self.compiled = {"advance": None}

    monkeypatch.setattr(Programs, "compile", pretend)
    monkeypatch.setattr("purejaxppo.runner.programs._bytes_needed", lambda _: 0)


def fitted(settings):
    experiment = plan(WIDE, settings | {"eval_episodes": 0})
    [group] = Trainers().group(experiment.members)
    programs = Programs(group, experiment.options, available=jax.devices()[:1])
    return programs.fitted(len(group.members))


def test_a_small_host_beside_a_large_device_takes_fewer_members_or_refuses(
    no_compiling, monkeypatch
):
    """A member's observations take 4 MB, of which the host holds two copies."""
    settings = tiny(seeds=6, num_envs=10_000, rollout_steps=1, total_steps=10_000, kernels="plain")
    monkeypatch.setattr(machine, "device_memory", lambda: 80e9)
    monkeypatch.setattr(machine, "host_memory", lambda: 20e6)
    assert fitted(settings).size == 2
    assert fitted(SAC | {"buffer_size": 500_000}).size == 3  # 1.2 GB, which pass in pieces
    monkeypatch.setattr(machine, "host_memory", lambda: 5e6)
    with pytest.raises(pj.UsageError, match=r"host's memory.* 0.005 GB. Lower num_envs = 10,000"):
        fitted(settings)


def test_on_a_cpu_the_limit_counts_the_process_itself(no_compiling):
    """A member takes 0.41 GB."""
    assert fitted(SAC | {"buffer_size": 500_000, "max_memory_gb": 2}).size == 1


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": 8e9}),
        ("0::/job/step", {"job/memory.max": 8e9, "job/step/memory.max": 9e9}),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 8e9}),
        ("4:memory:/seen/from/outside", {"memory/memory.limit_in_bytes": 8e9}),
    ],
)
def test_any_control_group_above_the_process_limits_the_host(own, files, tmp_path, monkeypatch):
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit:.0f}\n")
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64e9))
    assert hardware.host_memory() == 4e9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (SAC | {"updates_per_step": 1e9}, "rollout_steps × updates_per_step = 8,000,000,000"),
        (SAC | {"batch_size": 1e9}, "buffer_size = 12,000 .* batch_size = 1,000,000,000"),
        (SAC | {"batch_size": 1e6, "buffer_size": 1e6, "hidden": [1e4]}, "Lower batch_size = 1,0"),
        (SAC | {"buffer_size": 1e6, "seeds": 20, "pbt_every": 1}, "Lower buffer_size = 1,000,000,"),
        (tiny(epochs=1e6), "epochs × minibatches = 2,000,000"),
        (tiny(hidden=[1e5, 1e5]), "Lower hidden = 100,000,"),
        (tiny(hidden=[1e4], eval_episodes=1e6), "Lower eval_episodes = 1,000,000"),
        (tiny(1e4, history=1024, num_envs=1e4), "Lower history = 1,024 or num_envs = 10,000,"),
    ],
)
def test_a_product_of_sizes_is_refused_at_once_by_name(settings, message, monkeypatch):
    monkeypatch.setattr(Programs, "compile", None)
    with pytest.raises(pj.UsageError, match=message):
        pj.run(WIDE, **{"kernels": "plain", "max_memory_gb": 12} | settings)
