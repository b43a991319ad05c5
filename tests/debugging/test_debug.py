from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purejaxppo as pj
from purejaxppo.cli import main
from purejaxppo.debugging.origin import find_origins

FILE = Path(__file__).with_name("rocket.py")
ROCKET = f"{FILE}:Rocket"
SMALL = {"num_envs": 16, "rollout_steps": 32, "epochs": 2, "hidden": [16], "lr": 1e-2}


def marked(mark, file=FILE):
    lines = Path(file).read_text().splitlines()
    return next(i + 1 for i, line in enumerate(lines) if line.endswith(f"# mark: {mark}"))


def trained(tmp_path, says, **settings):
    with pytest.warns(RuntimeWarning) as caught:
        run = pj.run(ROCKET, out=tmp_path / "run", **SMALL | settings)
    assert any(says in str(x.message) for x in caught), [str(x.message) for x in caught]
    return run


def test_a_nan_that_only_a_trained_policy_meets_is_traced_to_its_line(tmp_path, capsys):
    pj.check_env(pj.make(ROCKET))
    run = trained(
        tmp_path, "in obs.height; the step was lost. `purejaxppo debug", total_steps=20_000, seeds=3
    )
    for member in range(3):
        found = run.debug(member)
        assert (found.source, found.field, found.member) == ("step", "obs.height", member)
        assert (Path(found.file), found.line) == (FILE, marked("density"))
        own = run.metrics[run.metrics.member == member]
        first = np.flatnonzero(own.nonfinite_steps)[0]
        assert first > 0
        assert f"iteration {first}:" in found.text

    _, state, action, params = found.arguments
    assert 21 < state["height"] < 22.25
    assert action[0] > 0
    assert params["ceiling"] == 22
    assert np.isnan(found.env.step(*found.arguments)[1].obs["height"])

    main(["debug", str(run.path), "--member", "2"])
    printed = capsys.readouterr().out
    assert printed.strip() == found.text
    assert "sqrt(-" in printed
    assert "density = jnp.sqrt(1 - height" in printed


def test_the_step_is_found_behind_wrappers_and_randomisation_and_on_split_devices(tmp_path):
    settings = {"action_repeat": 2, "action_delay": 1, "history": 2, "obs_noise": 0.1}
    settings |= {"randomize": {"ceiling": "5..6"}, "num_envs": 64, "minibatches": 2}
    found = trained(
        tmp_path, "in obs.height", total_steps=4096, eval_episodes=0, **settings
    ).debug()
    assert found.line == marked("density")
    _, state, _, params = found.arguments
    assert 5 < params["ceiling"] < 6
    assert abs(state["height"] - params["ceiling"]) < 1
    assert np.isnan(found.env.step(*found.arguments)[1].obs["height"])


def test_a_reset_is_traced_too(tmp_path):
    sweep = {"env_params.start": [0.0, 1.2]}
    run = trained(tmp_path, "reset gave NaN", total_steps=1024, sweep=sweep, eval_episodes=0)
    assert run.debug(0).source is None
    in_reset = run.debug()
    assert (in_reset.member, in_reset.source, in_reset.line) == (1, "reset", marked("reset"))
    assert np.isnan(in_reset.env.reset(*in_reset.arguments)[1]["height"])


def test_a_nan_of_evaluation_alone_is_found_again(tmp_path):
    settings = {"eval_env_params": {"ceiling": 2.0}, "env_params": {"ceiling": 100.0}}
    found = trained(tmp_path, "purejaxppo debug", total_steps=4096, **settings).debug()
    assert found.line == marked("density")
    assert "evaluation:" in found.text
    assert found.arguments[3]["ceiling"] == 2


def root_of_advantage(terms, hyper):
    return -terms.ratio * jnp.sqrt(terms.advantage)


def root_of_reward(rollout):
    return rollout.replace(reward=jnp.sqrt(rollout.reward))


def test_an_update_or_an_extension_that_made_it_is_named(tmp_path):
    settings = {"total_steps": 512, "eval_episodes": 0}
    found = trained(tmp_path / "a", "update", objective=root_of_advantage, **settings).debug()
    assert (found.source, found.arguments) == ("update", ())
    assert "policy_loss" in found.text
    assert "value_loss" not in found.text
    found = trained(tmp_path / "b", "extension", postprocess=root_of_reward, **settings).debug()
    assert found.source == "extension"


def in_a_while(x):
    return jax.lax.while_loop(lambda x: x > -1, lambda x: jnp.log(x), x)  # mark: in_a_while


def in_a_branch(x):
    harmless = jnp.log(-x)
    bad = jax.lax.cond(x > 0, lambda: (x - x) / (x - x), lambda: x)  # mark: in_a_branch
    return jnp.where(x > 0, bad, harmless)


def overflow(x):
    huge = jnp.exp(100 * x)  # mark: overflow
    return huge - huge


def written_infinity(x):
    bound = jnp.maximum(x, jnp.inf)
    return bound * (x - x)  # mark: written_infinity


def in_a_stacked_output(x):
    def root(total, each):
        return total, jax.nn.relu(jnp.sqrt(total - each))  # mark: in_a_stacked_output

    return jax.lax.scan(root, x, jnp.arange(4.0), reverse=True)[1].sum()


def in_a_library(x):
    return jax.jit(jnp.linalg.cholesky)(-x * jnp.eye(2))[0, 0]  # mark: in_a_library


@pytest.mark.parametrize(
    "function",
    [in_a_while, in_a_branch, overflow, written_infinity, in_a_stacked_output, in_a_library],
)
def test_the_origin_is_the_operation_whose_number_reaches_the_result(function):
    result, origins = find_origins(function, jnp.float32(2))
    assert np.isnan(result)
    assert origins[""].lines[0].number == marked(function.__name__, __file__)
