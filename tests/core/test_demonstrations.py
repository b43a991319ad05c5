"""Episodes in files, and their check against spaces."""

import numpy as np
import pytest
from gymnasium import spaces as gym

import purejaxppo as pj
from purejaxppo import core

OBS = gym.Dict(
    position=gym.Box(-1, 1, (2,)), cell=gym.Discrete(3, start=1), critic=gym.Box(-9, 9, (1,))
)
ACTION = gym.Tuple((gym.Box(0, 2, (1,)), gym.Discrete(2)))


def episode(steps, **changes):
    time = np.arange(steps)
    obs = {"position": np.stack([time, -time], 1) / 10, "cell": 1 + time % 3}
    found = {"obs": obs, "action": (np.ones((steps, 1)), time % 2), "reward": time * 1.0}
    return {name: x for name, x in (found | changes).items() if x is not None}


def flat(**changes):
    arrays = {
        "obs.position": np.zeros((5, 2)),
        "obs.cell": np.ones(5),
        "action.0": np.ones(5),
        "action.1": np.zeros((5, 1)),
        "terminated": np.array([0.0, 1.0, 0.0, 0.0, 0.0]),
    }
    return {name: x for name, x in (arrays | changes).items() if x is not None}


def test_episodes_come_back_from_their_file(tmp_path):
    first = episode(2, terminated=[False, True], info={"reward/upright": [0.5, np.nan]})
    second = episode(3, info={"reward/upright": np.zeros(3)})
    file = pj.save_episodes(tmp_path / "episodes", [first, second])
    with np.load(file, allow_pickle=False) as stored:
        assert stored["obs.cell"].tolist() == [1, 2, 1, 2, 3]
        assert stored["terminated"].tolist() == [0, 1, 0, 0, 0]
        assert stored["truncated"].tolist() == [0, 0, 0, 0, 1]
    loaded = pj.load_episodes(file)
    for given, found in zip([first, second], loaded, strict=True):
        for name in ("obs", "reward", "info"):
            np.testing.assert_equal(found[name], given[name])
    np.testing.assert_equal(*(core.read_demonstrations(x, OBS, ACTION) for x in (file, loaded)))


def test_flat_float64_arrays_take_their_spaces_types(tmp_path):
    np.savez(tmp_path / "flat.npz", **flat(**{"obs.cell": np.array([1.0, 2, 3, 2, 1])}))
    steps = core.read_demonstrations(tmp_path / "flat.npz", OBS, ACTION)
    assert steps.obs["position"].dtype == np.float32
    assert steps.obs["cell"].dtype == np.int32
    assert [x.shape for x in steps.action] == [(5, 1), (5,)]
    assert steps.obs["critic"] is None
    assert steps.reward is None
    assert steps.has_next_obs.tolist() == [1, 0, 1, 1, 0]
    assert steps.next_obs["cell"][steps.has_next_obs].tolist() == [2, 2, 1]


def test_a_simulators_own_observation_fits_the_dict_that_an_adapter_has_made():
    space = gym.Dict(observed=gym.Box(0, 1, (2,)), action_mask=gym.MultiBinary(2))
    episodes = [{"obs": np.ones((3, 2)), "next_obs": np.zeros((3, 2)), "action": [0, 1, 0]}]
    steps = core.read_demonstrations(episodes, space)
    assert steps.obs["observed"].all()
    assert not steps.next_obs["observed"].any()
    assert steps.has_next_obs.all()
    with pytest.raises(pj.UsageError, match=r"obs\.action_mask is missing"):
        core.read_demonstrations(episodes, space, gym.Discrete(2))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (flat(**{"obs.position": np.zeros((5, 3))}), r"obs.position .* \(5, 3\), .* \(5, 2\)"),
        (flat(**{"obs.position": np.full((5, 2), 1e300)}), "obs.position .* finite"),
        (flat(reward=[0, 0, np.nan, 0, 0]), "reward .* nan at step 2"),
        (flat(**{"obs.cell": np.full(5, 1.5)}), "obs.cell .* whole numbers"),
        (flat(**{"obs.cell": np.zeros(5, int)}), "obs.cell .* outside its space"),
        (flat(**{"action.0": np.full(5, 90.0)}), "action.0 .* 90.0 .* outside its space"),
        (flat(**{"obs.cell": None}), "obs.cell is missing"),
        (flat(**{"action.1": None}), "action.1 is missing"),
        (flat(**{"obs.speed": np.ones(5)}), "have obs.speed"),
        (flat(**{"next_obs.cell": np.ones(5)}), "next_obs.position is missing"),
        (flat(reward=np.ones(3)), "reward .* 3 steps, but obs.position has 5"),
        (flat(reward=np.ones(4)), "If obs has the final one too"),
        (flat(rewards=np.ones(5)), "rewards .* is none of obs, action, reward"),
        (flat(terminated=None), "where episodes end"),
        (flat(terminated=np.full(5, 0.99)), "terminated .* true or false"),
        (flat(terminated=np.zeros((5, 4))), "end to end"),
        ([flat()], "terminated in episode 0 is true at step 1"),
        ([episode(2), episode(2, reward=None)], "reward is in only one"),
        ([episode(2), episode(2, reward=np.ones((2, 2)))], r"reward has shape \(\) in episode 0"),
        ([episode(2, obs=[{"cell": 1}, {"cell": 2}])], "obs in episode 0 has dtype object"),
        ([episode(2, reward=[[1], [1, 2]])], "unequal shapes"),
        ([episode(2, obs=None)], "obs is missing from episode 0"),
        ([episode(0)], "a row for each step"),
        ([np.ones(3)], "episode 0 must be a dict"),
        ([], "at least one episode"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_name(source, message):
    with pytest.raises(pj.UsageError, match=message):
        core.read_demonstrations(source, OBS, ACTION)


def test_other_files_are_refused_with_their_cause(tmp_path):
    np.savez(tmp_path / "pickled.npz", obs=np.array([episode(2), episode(3)]))
    np.save(tmp_path / "one.npy", np.ones(3))
    causes = {"pickled.npz": "obs in .* pickle", "one.npy": "no .npz", "absent.npz": "No such"}
    for name, cause in causes.items():
        with pytest.raises(pj.UsageError, match=cause):
            pj.load_episodes(tmp_path / name)
