"""The trainer."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import AxisName, Config, Hyper, PyTree, UsageError, settings, unknown_name
from purejaxppo.environments.host.callback import own_errors
from purejaxppo.environments.randomized import RandomizedVectorEnv
from purejaxppo.environments.registry import adapt
from purejaxppo.environments.vector import VectorEnv, strongly_typed, vectorise
from purejaxppo.kernels.target import choosing, for_each_platform
from purejaxppo.networks.summary import describe_model
from purejaxppo.ppo.normalisers import reward_scale
from purejaxppo.ppo.schedules import anneals
from purejaxppo.ppo.state import Metrics, TrainState
from purejaxppo.trainer import checks, guards
from purejaxppo.trainer.evaluation import Player, Scores
from purejaxppo.trainer.host_evaluation import scores_in_rounds
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.policy_groups import form_groups
from purejaxppo.trainer.start import started_from
from purejaxppo.trainer.stepper import Stepper


class PPO:
    """PPO for one environment and `Config`. It holds no state, and its methods are pure.

    So each can go under `jax.jit`, and under `jax.vmap` over keys, `Hyper` and `env_params`.

    Args:
        env: An id for `make`, an environment from a supported library, your own `Env`, or a
            function that builds one.
        config: The settings that shape the program. Without it, the defaults.

    Attributes:
        env: The environment, as an `Env`.
        config: The settings.
    """

    def __init__(self, env: Any, config: Config | None = None) -> None:
        checks.check_type("config", config, Config)
        self.config = config or Config()
        # Spaces and limits are read as plain numbers, also where this is called inside `jit`.
        with jax.core.eval_context():
            self.env = adapt(env)
            self.envs = self.fixed_envs = vectorise(self.env)
            if config is None and self.envs.on_host and self.env.size:
                self.config = Config(num_envs=self.env.size)
            self.groups = form_groups(self.envs, self.config)
            if self.config.randomize:
                self.envs = RandomizedVectorEnv(self.env, self.config.randomize)
            self.stepper = Stepper(self.envs, self.groups, self.config)
        self.env_source = env if isinstance(env, str) else self.env  # an id can be stored
        # Called without a user's jit, these still compile once and not at every call.
        # `debugging` is an argument only since `jit` doesn't trace again when that flag changes.
        self._jitted_init = jax.jit(self.stepper.first_state)
        self._jitted_step = jax.jit(self._step, static_argnames=("axis_name", "debugging"))
        # JAX would keep the program of a bare `scan` for good, and compile it anew at each call.
        self._jitted_train = jax.jit(self._train, static_argnames="debugging")
        self._jitted_play = jax.jit(
            self._play, static_argnames=("envs", "count", "greedy", "max_steps", "debugging")
        )

    def train(
        self,
        key: jax.Array,
        hyper: Hyper | None = None,
        env_params: PyTree = None,
        *,
        policy: Policy | JointPolicy | None = None,
    ) -> tuple[TrainState, Metrics]:
        """The whole run: `init`, and then `step` until `total_steps`. It takes what `init` takes.

        Returns:
            The final state, and each metric by name as an array [iterations].
        """
        state = self.init(key, hyper, env_params, policy=policy)
        return self._jitted_train(state, guards.is_debugging())

    def init(
        self,
        key: jax.Array,
        hyper: Hyper | None = None,
        env_params: PyTree = None,
        *,
        policy: Policy | JointPolicy | None = None,
    ) -> TrainState:
        """The state before the first iteration.

        Args:
            key: One random key, as from `jax.random.key(0)`. It decides the whole run.
            hyper: The traced numbers, such as the learning rate. Without it, the defaults.
            env_params: The environment's parameters. Without them, its `default_params`.
            policy: Weights and a normaliser to start from, as after behaviour cloning.
        """
        checks.check_type("hyper", hyper, Hyper)
        env_params = self.envs.default_params if env_params is None else env_params
        state = self._jitted_init(checks.as_key(key), self._complete(hyper or Hyper()), env_params)
        return state if policy is None else started_from(state, policy, self.groups)

    def step(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """One iteration: a rollout and its updates.

        Args:
            state: From `init`, or from the last `step`.

        Returns:
            The next state, and each metric by name as a scalar.
        """
        state = state.replace(hyper=self._complete(state.hyper))
        learners = [group.learner for group in self.groups.values() if not group.config.frozen]
        if any(anneals(learner, state.hyper) for learner in learners):
            checks.check_within_the_run(state, self.config)
        result = self.step_across_devices(state, ())
        for sentence in self.stepper.unread_extras(result[0].hyper).values():
            raise UsageError(sentence)
        return result

    @own_errors()
    def step_across_devices(
        self, state: TrainState, axis_name: AxisName
    ) -> tuple[TrainState, Metrics]:
        """`step` within a `shard_map` that splits the environments along `axis_name`."""
        return self._jitted_step(state, axis_name, guards.is_debugging())

    @overload
    def evaluate(
        self, state: TrainState, key: jax.Array, *, episodes: int = ..., greedy: bool = ...,
        by_agent: Literal[False] = ..., env_params: PyTree = ..., max_steps: int | None = ...,
        metric: str | None = ...,
    ) -> jax.Array: ...  # fmt: skip

    @overload
    def evaluate(
        self, state: TrainState, key: jax.Array, *, episodes: int = ..., greedy: bool = ...,
        by_agent: Literal[True], env_params: PyTree = ..., max_steps: int | None = ...,
    ) -> dict[str, jax.Array]: ...  # fmt: skip

    def evaluate(
        self,
        state: TrainState,
        key: jax.Array,
        *,
        episodes: int = 128,
        greedy: bool = True,
        by_agent: bool = False,
        env_params: PyTree = None,
        max_steps: int | None = None,
        metric: str | None = None,
    ) -> jax.Array | dict[str, jax.Array]:
        """Play new episodes, without learning.

        Args:
            state: One member's state.
            key: Decides the episodes.
            episodes: How many to play, all at once.
            greedy: Take the likeliest action. Otherwise actions are sampled, as in training.
            by_agent: Give each agent's returns, as a dict, and not their sum.
            env_params: Parameters to play with, and no `randomize`. Without them, those of
                training, with each schedule at its end and no curriculum.
            max_steps: Stop each episode after so many steps.
            metric: `"info/NAME"` or `"info/NAME/sum"`, to get that in place of the return.

        Returns:
            The raw return of each episode, [episodes].
        """
        checks.check_one_member(state)
        count = settings.whole(1)("episodes", episodes)
        max_steps = settings.optional(settings.whole(1))("max_steps", max_steps)
        envs, params = self.envs, self.final_env_params(state)
        if env_params is not None:
            envs, params = self.fixed_envs, strongly_typed(env_params)
        if metric is not None and metric not in envs.metric_names:
            raise unknown_name("metric", metric, envs.metric_names)
        scores = self.play(envs, state, params, checks.as_key(key), count, bool(greedy), max_steps)
        if metric is not None:
            return scores.info[metric]
        return scores.returns if by_agent else jnp.asarray(sum(scores.returns.values()))

    @own_errors()
    def play(
        self, envs: VectorEnv, state: TrainState, params: PyTree, key: jax.Array, count: int,
        greedy: bool, max_steps: int | None,
    ) -> Scores:  # fmt: skip
        """`evaluate` in any `envs` with the same spaces."""
        how = count, greedy, max_steps, guards.is_debugging()
        return self._jitted_play(envs, state.learners, params, key, *how)

    def final_env_params(self, state: TrainState) -> PyTree:
        """What evaluation plays with: one yardstick for the whole run."""
        return self.stepper.final_env_params(state)

    def policy(self, state: TrainState) -> Policy | JointPolicy:
        """The trained policy, with its normaliser.

        Args:
            state: One member's state.

        Returns:
            A `Policy`, or with several agents, their `JointPolicy`.
        """
        checks.check_one_member(state)
        policies = {}
        for name, own in state.learners.items():
            group = self.groups[name]
            scale = (
                reward_scale(own.return_stats) if group.config.normalize_reward else jnp.ones(())
            )
            params = {part: x for part, x in own.params.items() if part != "extensions"}
            policies[name] = Policy(params, own.obs_stats, scale, group.model, group.agents)
        return JointPolicy(policies) if self.envs.is_multi_agent else policies.popitem()[1]

    def describe(self) -> str:
        """What was built for each part of the spaces, as text to print."""
        if not self.envs.is_multi_agent:
            return describe_model(next(iter(self.groups.values())).model)
        return "\n\n".join(
            f"policy {name} ({', '.join(group.agents)})\n{describe_model(group.model)}"
            for name, group in self.groups.items()
        )

    def _train(self, state: TrainState, debugging: bool) -> tuple[TrainState, Metrics]:
        return jax.lax.scan(lambda s, _: self.step(s), state, length=self.config.iterations)

    def _step(
        self, state: TrainState, axis_name: AxisName, debugging: bool
    ) -> tuple[TrainState, Metrics]:
        choices = [group.kernels for group in self.groups.values()]
        for choice in choices:
            choice.check(self.stepper.extra_names(state.hyper))
        may_fuse = any(choice.fuses for choice in choices)
        step = self._with_physics(partial(self.stepper.step, axis_name=axis_name))
        return for_each_platform(step, cuda=may_fuse, calls_host=self.envs.on_host)(state)

    def _play(
        self, envs: VectorEnv, learners: PyTree, params: PyTree, key: jax.Array, count: int,
        greedy: bool, max_steps: int | None, debugging: bool,
    ) -> Scores:  # fmt: skip
        envs = self.stepper.opponents.fixed(envs)
        player = Player(envs, self.groups, greedy)
        in_rounds = partial(scores_in_rounds, player, simulators=self.config.num_envs)
        play: Any = in_rounds if envs.on_host else player.scores
        scores = self._with_physics(partial(play, count=count, max_steps=max_steps))
        return for_each_platform(scores, calls_host=envs.on_host)(learners, params, key)

    def _with_physics(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return choosing(physics=self.config.physics)(function)

    def _complete(self, hyper: Hyper) -> Hyper:
        """Add the numbers in `Config.policies`, beneath those in `Hyper.policies`.

        All become float32, so that however a number was written, it needs no new compilation.
        """
        checks.check_hyper(hyper, list(self.groups))
        own: dict[str, Any] = {}
        for name, group in self.groups.items():
            layers: Any = group.own_hyper, hyper.policies.get(name, {})
            extra = {key: x for layer in layers for key, x in layer.get("extra", {}).items()}
            own[name] = {key: x for layer in layers for key, x in layer.items() if key != "extra"}
            own[name] |= {"extra": extra} if extra else {}
        hyper = copy.copy(hyper)  # `replace` would check each value, and so wait for the device
        vars(hyper)["policies"] = {name: values for name, values in own.items() if values}
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.float32) if isinstance(x, jax.Array) else np.float32(x),
            hyper,
        )
