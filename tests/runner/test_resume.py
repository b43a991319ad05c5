import json
import re
import resource
import shutil
import signal

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import (
    NOISE,
    Clock,
    assert_same,
    assert_same_run,
    final_state,
    rewrite_checkpoint,
    room_for_two,
    small,
    stop_at,
    tiny,
    without,
)

import purejaxppo as pj
from purejaxppo.runs.checkpoints import Checkpoint
from purejaxppo.runs.directory import RunDirectory

SETTINGS = tiny(10, eval_every=3)


@pytest.fixture(scope="module")
def whole():
    return pj.run(NOISE, **SETTINGS)


@pytest.fixture(scope="module")
def stopped_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("purejaxppo.runner.batch._CHUNK_SECONDS", 0)
        return pj.run(NOISE, **SETTINGS, checkpoint_seconds=0, callback=stop_at(5 * 32))


@pytest.fixture
def half(stopped_once, tmp_path):
    """A run stopped after 5 of 10 iterations, and then moved."""
    return shutil.copytree(stopped_once.path, tmp_path / "moved run ü")


def test_five_iterations_and_five_more_equal_ten(whole, half):
    before = pj.load(half)
    assert before.summary.steps.tolist() == [160] * 3
    assert sorted(path.name for path in half.glob("checkpoints/0/[0-9]*")) == ["4", "5"]
    assert_same_run(pj.resume(half), whole)
    assert len(before.metrics) == 15


def test_a_run_that_stored_kernels_as_fused_resumes_and_trains_as_auto_does(whole, half):
    for file in (half / "run.json", half / "experiment.toml"):
        text, count = re.subn(r'(kernels"?:? (= )?)"auto"', r'\1"fused"', file.read_text())
        assert count
        file.write_text(text)
    assert len(pj.load(half).summary) == 3
    assert_same_run(pj.resume(half), whole)


def test_fused_stands_for_auto_in_a_config_a_sweep_a_policy_and_a_file(tmp_path):
    assert pj.Config(kernels="fused") == pj.Config(kernels="auto")
    trainer = pj.PPO(Clock(), small(policies={"agent": {"kernels": "fused"}}))
    assert trainer.teams["agent"].config.kernels == "auto"

    file = tmp_path / "old.toml"
    file.write_text(f'env = "{NOISE}"\n[sweep]\nkernels = ["auto", "fused"]\n')
    summary = pj.load(pj.run(file, **tiny(2, seeds=1)).path).summary
    assert summary.kernels.tolist() == ["auto", "fused"]
    assert summary.eval_return[0] == summary.eval_return[1]


def test_a_finished_run_resumes_without_work(whole, compilations):
    assert_same_run(pj.resume(whole.path), whole)
    assert not compilations


def flip_a_byte(checkpoint):
    weights = RunDirectory(checkpoint.parents[2]).checkpoints.require([0]).arrays
    wanted = weights["state.learners.agent.opt_state.0.mu"].tobytes()[:32]
    [(path, data)] = [
        (path, bytearray(path.read_bytes()))
        for path in checkpoint.glob("*.npz")
        if wanted in path.read_bytes()
    ]
    data[data.index(wanted)] ^= 1
    path.write_bytes(data)


def cut_short(checkpoint):
    for path in checkpoint.glob("*.npz"):
        path.write_bytes(path.read_bytes()[:50])


@pytest.mark.parametrize("damage", [flip_a_byte, cut_short])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(whole, half, damage):
    damage(half / "checkpoints/0/5")
    with pytest.warns(RuntimeWarning, match=r"checkpoints/0/5 is damaged"):
        resumed = pj.resume(half)
    assert_same_run(resumed, whole)


@pytest.mark.filterwarnings("ignore:The checkpoint")
@pytest.mark.parametrize("damage", [cut_short, shutil.rmtree])
def test_without_a_sound_checkpoint_nothing_is_given_up(half, damage):
    for checkpoint in ("4", "5"):
        damage(half / "checkpoints/0" / checkpoint)
    with pytest.raises(pj.UsageError, match=r"Member 0 has (only damaged|no) checkpoint"):
        pj.resume(half)
    assert len(pj.load(half).metrics) == 15


@pytest.mark.parametrize(("room", "file"), [(3000, "parquet"), (7000, "checkpoints")])
def test_a_write_that_fails_leaves_the_run_resumable(whole, half, room, file):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(rows):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))

    try:
        with pytest.raises(pj.UsageError, match=rf"Can't write .*{file}.*too large.*resume"):
            pj.resume(half, callback=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_same_run(pj.resume(half), whole)


def test_ctrl_c_and_a_failing_callback_save_first(whole, half, single_steps, ctrl_c_is_heeded):
    with pytest.raises(KeyboardInterrupt):
        ctrl_c = lambda rows: signal.raise_signal(signal.SIGINT)  # noqa: E731
        pj.resume(half, checkpoint_seconds=1e6, callback=ctrl_c)
    assert pj.load(half).summary.steps.tolist() == [6 * 32] * 3
    with pytest.raises(ZeroDivisionError):
        pj.resume(half, callback=lambda rows: 1 / 0)
    assert pj.load(half).summary.steps.tolist() == [7 * 32] * 3
    assert_same_run(pj.resume(half), whole)


def test_an_extended_run_anneals_as_the_longer_one_does(half):
    longer = pj.resume(half, total_steps=20 * 32)
    rates = longer.metrics.query("member == 0").lr
    expected = [1 - i / 10 for i in range(5)] + [1 - i / 20 for i in range(5, 20)]
    np.testing.assert_allclose(rates, np.multiply(expected, 3e-3), rtol=1e-5)
    assert "total_steps = 640" in (half / "experiment.toml").read_text()
    assert pj.load(half).summary.steps.tolist() == [640] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_steps": 64}, "already trained 160"),
        ({"lr": 0.1}, "trained with lr = 0.003"),
        ({"seeds": 4}, "trained with seeds = 3"),
        ({"sweep": {"clip": [0.1, 0.2]}}, "trained with clip"),
        ({"env": "CartPole-v1"}, "trained with env"),
    ],
)
def test_a_resumed_run_keeps_its_settings(half, changes, message):
    files = {path: path.read_bytes() for path in half.glob("*.*")}
    with pytest.raises(pj.UsageError, match=message):
        pj.resume(half, **changes)
    assert {path: path.read_bytes() for path in half.glob("*.*")} == files


def test_state_that_is_newer_than_a_checkpoint_takes_its_first_value(whole, half):
    expected = pj.load(half).evaluate()
    rewrite_checkpoint(half, without(r"hyper\.(clip|lr)|kl_multiplier"))
    pd.testing.assert_frame_equal(pj.load(half).evaluate(), expected)
    assert_same_run(pj.resume(half), whole)


def test_each_member_gets_its_own_first_value(single_steps):
    rewards = [1.0, 2.0, 4.0]
    settings = tiny(2, seeds=1, sweep={"env_params.reward": rewards})
    path = pj.run(Clock(max_steps=3), **settings, callback=stop_at(32)).path
    rewrite_checkpoint(path, without("env_params.reward|discounted_returns"))
    resumed = pj.resume(path, env=Clock(max_steps=3))
    assert resumed.summary.eval_return.tolist() == [3 * reward for reward in rewards]


@pytest.mark.parametrize(
    "change",
    [
        *map(without, [r"\.params\.", "opt_state", "obs_stats", "return_stats", "episodes.obs"]),
        lambda arrays: arrays | {"state.hyper.clip": np.ones((3, 2))},
    ],
)
def test_what_was_trained_has_no_default_and_a_wrong_shape_is_refused(half, change):
    rewrite_checkpoint(half, change)
    with pytest.raises(pj.UsageError, match="doesn't fit the code as it is now"):
        pj.resume(half)


@pytest.mark.parametrize(
    ("trained", "opened", "is_named"),
    [("rbg", "threefry2x32", False), ("threefry2x32", "rbg", True)],
)
def test_a_run_keeps_its_random_generator(trained, opened, is_named, single_steps, own_programs):
    with jax.default_prng_impl(trained):
        unbroken = pj.run(NOISE, **tiny(2))
        first = pj.run(NOISE, **tiny(2), callback=stop_at(32))
    if not is_named:
        manifest = json.loads((first.path / "run.json").read_text())
        assert manifest.pop("prng_impl") == trained
        (first.path / "run.json").write_text(json.dumps(manifest))
    with jax.default_prng_impl(opened):
        loaded = pj.load(first.path)
        assert loaded.policy().act(np.full(3, 100.0))[0] in range(3)
        pd.testing.assert_frame_equal(loaded.evaluate(seed=0), first.summary)
        assert_same_run(pj.resume(first.path), unbroken)


def test_an_edit_to_the_stored_file_is_noticed(half):
    path = half / "experiment.toml"
    path.write_text(path.read_text().replace("gamma = 0.995", "gamma = 0.5"))
    with pytest.raises(pj.UsageError, match=r"gamma = 0.995, which can't become 0.5"):
        pj.resume(half)


def test_on_a_smaller_machine_a_batch_is_split_and_goes_on(whole, half):
    resumed = pj.resume(half, max_memory_gb=room_for_two())
    batches = [json.loads(p.read_text()) for p in sorted(half.glob("checkpoints/*/members.json"))]
    assert batches == [[0, 1, 2], [0, 1], [2]]
    pd.testing.assert_frame_equal(resumed.metrics, whole.metrics, atol=1e-4)
    assert_same(final_state(resumed), final_state(whole), 1e-4)


def test_python_objects_are_asked_for_again(single_steps):
    def objective(terms, hyper):
        return -terms.ratio * terms.advantage

    ppo = pj.PPO(Clock(max_steps=3), small(4, objective=objective))
    first = pj.run(ppo, callback=stop_at(64))
    with pytest.raises(pj.UsageError, match=r"env held a Python object \(Clock\)"):
        pj.resume(first.path)
    resumed = pj.resume(first.path, env=ppo.env, objective=objective)
    assert resumed.metrics.step.tolist() == [32, 64, 96, 128]
    assert pj.load(first.path).summary.eval_return.tolist() == [3]


def test_gymnasium_goes_on_with_new_episodes(single_steps):
    first = pj.run("gymnasium/CartPole-v1", **tiny(4, seeds=1), callback=stop_at(64))
    resumed = pj.resume(first.path)
    assert resumed.metrics.step.tolist() == [32, 64, 96, 128]
    assert final_state(resumed)["state.learners.agent.obs_stats.actor.count"].tolist() == [[0, 128]]


def test_steps_are_counted_past_32_bits(half):
    """The run is made to stand one iteration short of 2,667,577,344 steps."""
    checkpoints, last = RunDirectory(half).checkpoints, 2_667_577_344 // 32
    arrays = checkpoints.require([0, 1, 2]).arrays
    arrays["state.iteration"][:] = last - 1
    checkpoints.save([0, 1, 2], Checkpoint(last - 1, arrays))
    resumed = pj.resume(half, total_steps=2_667_577_344)
    assert resumed.summary.steps[0] == resumed.metrics.step.max() == 2_667_577_344
