"""The trainer: an algorithm in an environment, as the pure functions `init`, `step` and `train`.

A `Team` holds what is fixed about one policy. A *kernel* is one fast function that our compiler
makes for a CPU. A *fault* is a message about a mistake in the settings or the environment.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import (
    AxisName,
    Config,
    Hyper,
    PyTree,
    UsageError,
    algorithms,
    settings,
    unknown_name,
)
from purejaxppo.core.minibatches import count_windows
from purejaxppo.core.normalisers import Moments
from purejaxppo.core.state import Metrics, TrainState
from purejaxppo.core.statistics import is_debugging
from purejaxppo.environments.host.callback import own_errors
from purejaxppo.environments.host.simulators import HostAdapter
from purejaxppo.environments.params import with_parts
from purejaxppo.environments.randomized import RandomizedVectorEnv
from purejaxppo.environments.registry import adapt, vectorise
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import VectorEnv, strongly_typed
from purejaxppo.kernels.target import choosing, for_each_platform
from purejaxppo.networks.summary import describe_model
from purejaxppo.trainer import checks, declared
from purejaxppo.trainer.evaluation import Player, Scores
from purejaxppo.trainer.host_evaluation import scores_in_rounds
from purejaxppo.trainer.iteration import Iteration
from purejaxppo.trainer.policy import JointPolicy, Policy, network_params
from purejaxppo.trainer.teams import Team, form_teams
from purejaxppo.trainer.weights import converted_to_fit, weights_of

# Below this, a device waits longer for the others than it works on its share of a minibatch.
_MIN_SAMPLES_PER_DEVICE = 256


class Trainer:
    """Trains the algorithm that `config` names, in one environment. Its methods are pure.

    Users get it as `pj.Trainer`, a subclass in `api/trainers.py` that describes the arguments. The
    one difference is that this class reads no files. So if `config.opponent` is a path, whoever
    builds the trainer must set `opponents.read` to a function that loads it.
    """

    ALGORITHM: ClassVar[str | None] = None  # a subclass may be for one built-in algorithm alone

    def __init__(self, env: Any, config: Config | None = None, *, strict: bool = True) -> None:
        self._is_strict = strict
        named_settings = self._named_settings(config)
        self._has_central_critic = named_settings.get("central_critic", False)

        # Spaces and limits are read as plain numbers, also where this is called inside `jit`.
        with jax.core.eval_context():
            self.env = self.adapted(env)
            self.fixed_envs = vectorise(self.env)  # these never have `randomize`
            self.envs = self.fixed_envs
            self.check_environment(self.envs)
            self.config = self._config_for_env(named_settings)

            self.teams = form_teams(self.envs, self.config)
            for team in self.teams.values():
                for fault in checks.why_it_cannot_learn(team.config, team.model, team.agents):
                    self.refuse(fault)

            if self.config.randomize:
                self.envs = RandomizedVectorEnv(self.env, self.config.randomize)
            self._iteration = Iteration(self.envs, self.teams, self.config, self.refuse)
            declared.check_schedule(self.teams, self.config.schedule, self.refuse)

        self.schedule = self._iteration.schedule
        self.opponents = self._iteration.opponents
        self.reads = self._iteration.reads  # the names in `extra` that a traced step has asked for
        self.metric_prefixes = list(self._iteration.metric_prefixes.values())
        self.env_source = env if isinstance(env, str) else self.env  # an id can be stored

        # The methods are jitted here, so that they compile once even without a `jit` of the user's.
        # `debugging` says whether `jax_debug_nans` is on. It is a static argument only so that
        # `jit` traces again when that flag changes.
        self._jitted_init = jax.jit(self.choosing_kernels()(self._iteration.first_state))
        self._jitted_step = jax.jit(self._step, static_argnames=("axis_name", "debugging"))
        # Outside `jit`, a `scan` would be compiled anew at each call, and never be freed.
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
        """Run `init`, and then `step` until `total_steps`. The arguments are those of `init`.

        Returns:
            The final state, and each metric by name as an array [iterations].
        """
        state = self.init(key, hyper, env_params, policy=policy)
        return self._jitted_train(state, is_debugging())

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
            hyper: Such as the learning rate. What it doesn't name takes the algorithm's default.
            env_params: The environment's parameters. Without them, its `default_params`.
            policy: Weights and a normaliser to start from, as after behaviour cloning.
        """
        checks.check_type("hyper", hyper, Hyper)
        if env_params is None:
            env_params = self.envs.default_params
        key = checks.as_key(key)
        hyper = self._complete_hyper(hyper or Hyper())
        state = self._jitted_init(key, hyper, env_params)
        if policy is None:
            return state

        learners = dict(state.learners)
        for name, team in self.teams.items():
            weights = weights_of(policy, name)._replace(is_own=True)
            learners[name] = with_parts(learners[name], converted_to_fit(weights, team))
        return state.replace(learners=learners)

    def step(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """One iteration: a rollout and its updates.

        Args:
            state: From `init`, or from the last `step`.

        Returns:
            The next state, and each metric by name as a scalar.
        """
        state = state.replace(hyper=self._complete_hyper(state.hyper))
        for team in self.teams.values():
            if team.anneals(state.hyper) and not team.config.frozen:
                checks.check_within_the_run(state, self.config)
        next_state, metrics = self.step_across_devices(state, ())
        self.reads.refuse_unread(self.extra_names(state.hyper))
        return next_state, metrics

    @own_errors()
    def step_across_devices(
        self, state: TrainState, axis_name: AxisName
    ) -> tuple[TrainState, Metrics]:
        """`step` within a `shard_map` that splits the environments along `axis_name`."""
        return self._jitted_step(state, axis_name, is_debugging())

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
    ) -> Any:
        """Play new episodes, without learning.

        Args:
            state: One member's state.
            key: Decides the episodes.
            episodes: How many to play, all at once.
            greedy: Take the deterministic action. Otherwise actions are sampled.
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
        envs = self.envs
        params = self.schedule.final_params(state.env_params, state.hyper)
        if env_params is not None:
            envs = self.fixed_envs
            params = strongly_typed(env_params)
        if metric is not None and metric not in envs.metric_names:
            raise unknown_name("metric", metric, envs.metric_names)

        scores = self.play(envs, state, params, checks.as_key(key), count, bool(greedy), max_steps)
        if metric is not None:
            return scores.info[metric]
        if by_agent:
            return scores.returns
        return jnp.asarray(sum(scores.returns.values()))

    @own_errors()
    def play(
        self,
        envs: VectorEnv,
        state: TrainState,
        params: PyTree,
        key: jax.Array,
        count: int,
        greedy: bool,
        max_steps: int | None,
    ) -> Scores:
        """Play `count` episodes as `evaluate` does, in any `envs` with the same spaces."""
        return self._jitted_play(
            envs, state.learners, params, key, count, greedy, max_steps, is_debugging()
        )

    def policy(self, state: TrainState) -> Policy | JointPolicy:
        """The trained policy, with its normaliser.

        Args:
            state: One member's state.

        Returns:
            A `Policy`, or with several agents, their `JointPolicy`.
        """
        checks.check_one_member(state)
        policies = {}
        for name, learner_state in state.learners.items():
            team = self.teams[name]
            if team.config.normalize_reward:
                return_stats = learner_state.return_stats
            else:
                return_stats = Moments.start()
            params = network_params(learner_state.params)
            policies[name] = Policy(
                params, learner_state.obs_stats, return_stats, team.model, team.agents
            )
        if self.envs.is_multi_agent:
            return JointPolicy(policies)
        [policy] = policies.values()
        return policy

    def describe(self) -> str:
        """What was built for each part of the spaces, as text to print."""
        if not self.envs.is_multi_agent:
            [team] = self.teams.values()
            return describe_model(team.model)
        sections = []
        for name, team in self.teams.items():
            agents = ", ".join(team.agents)
            sections.append(f"policy {name} ({agents})\n{describe_model(team.model)}")
        return "\n\n".join(sections)

    def refuse(self, fault: str) -> None:
        """Raise `fault` as a `UsageError`, if the trainer is `strict`."""
        if self._is_strict:
            raise UsageError(fault)

    def check_environment(self, envs: VectorEnv) -> None:
        """Refuse an environment whose adapter has found a fault in it."""
        if envs.on_host:  # some faults of a simulator show only once it steps
            envs.env.is_strict = self._is_strict
        for fault in envs.faults:
            self.refuse(fault)

    def adapted(self, env: Any) -> Any:
        """Any environment as an `Env`, with its global state if a central critic needs that."""
        env = adapt(env)
        if self._has_central_critic and isinstance(env, HostAdapter):
            return env.with_global_state()
        return env

    def extra_names(self, hyper: Hyper) -> set[str]:
        """The names of the numbers in `extra` that `hyper` or a schedule sets, for any policy."""
        names = set()
        for dotted_name in [*named_parts(hyper), *self.config.schedule]:
            name = settings.without_policy_prefix(dotted_name)
            if name.startswith("extra."):
                names.add(name.removeprefix("extra."))
        return names

    def splits_into(self, devices: int) -> bool:
        """Whether one member's environments can be split over this many devices."""
        if devices == 1:
            return True
        if self.config.num_envs % devices != 0:
            return False
        envs_per_device = self.config.num_envs // devices
        return all(_can_learn_on_device(team, envs_per_device) for team in self.teams.values())

    def choosing_kernels(self) -> Any:
        """A context or decorator, within which a CPU uses our compiler if the settings allow it."""
        compiles = all(team.config.kernels != "plain" for team in self.teams.values())
        return choosing(compiles=compiles, compiles_environment=self.config.physics != "vmap")

    def with_kernels(self, function: Callable[..., Any], envs: VectorEnv) -> Callable[..., Any]:
        """Wrap `function`, which steps `envs`, so that it uses the platform's fastest kernels."""
        return for_each_platform(self.choosing_kernels()(function), calls_host=envs.on_host)

    def _named_settings(self, config: Config | None) -> dict[str, Any]:
        """The settings that the user has named, and always `algorithm`."""
        checks.check_type("config", config, Config)
        named_settings: dict[str, Any] = {"algorithm": self.ALGORITHM or algorithms.DEFAULT}
        if config is not None:
            named_settings |= config.given
        algorithm = named_settings["algorithm"]
        if self.ALGORITHM and algorithm in algorithms.BUILT_IN and algorithm != self.ALGORITHM:
            raise UsageError(f"config is for {algorithm}, but this is {self.ALGORITHM}.")
        return named_settings

    def _config_for_env(self, named_settings: dict[str, Any]) -> Config:
        """The `Config`. A fixed number of simulators from the user is the default `num_envs`."""
        simulators = self.env.size if self.envs.on_host else None
        if not simulators:
            return Config(**named_settings)
        named_settings.setdefault("num_envs", simulators)
        config = Config(**named_settings)
        if config.num_envs > simulators:
            self.refuse(self.env.too_few_message(config.num_envs))
        return config

    def _train(self, state: TrainState, debugging: bool) -> tuple[TrainState, Metrics]:
        def one_iteration(state: TrainState, _: None) -> tuple[TrainState, Metrics]:
            return self.step(state)

        return jax.lax.scan(one_iteration, state, length=self.config.iterations)

    def _step(
        self, state: TrainState, axis_name: AxisName, debugging: bool
    ) -> tuple[TrainState, Metrics]:
        step = partial(self._iteration.step, axis_name=axis_name)
        return self.with_kernels(step, self.envs)(state)

    def _play(
        self,
        envs: VectorEnv,
        learners: PyTree,
        env_params: PyTree,
        key: jax.Array,
        count: int,
        greedy: bool,
        max_steps: int | None,
        debugging: bool,
    ) -> Scores:
        """Score `count` episodes.

        `debugging` says whether `jax_debug_nans` is on, which turns our guards against NaNs off.
        It isn't read here. It is an argument so that `jit` traces again when it changes.
        """
        envs = self.opponents.fixed(envs)
        player = Player(envs, self.teams, greedy)

        def play(learners: PyTree, env_params: PyTree, key: jax.Array) -> Scores:
            if not envs.on_host:
                return player.scores(learners, env_params, key, count, max_steps)
            # There may be fewer simulators than episodes, so each plays several in turn.
            return scores_in_rounds(
                player,
                learners,
                env_params,
                key,
                count=count,
                max_steps=max_steps,
                simulators=self.config.num_envs,
            )

        return self.with_kernels(play, envs)(learners, env_params, key)

    def _complete_hyper(self, hyper: Hyper) -> Hyper:
        """Fill in what `hyper` doesn't name, from `Config.policies` and the defaults."""
        hyper = hyper.completed(self.config.algorithm)
        checks.check_hyper(hyper, list(self.teams))
        by_policy = {}
        for name, team in self.teams.items():
            values = _merged_hyperparameters(team.own_hyper, hyper.policies.get(name, {}))
            if values:
                by_policy[name] = values
        hyper = hyper.with_values(policies=by_policy)
        declared.check_hyper(self.teams, hyper, self.refuse)
        # With one dtype, a number needs no new compilation for being written as 1 and not 1.0.
        return jax.tree.map(_as_float32, hyper)


def _can_learn_on_device(team: Team, envs_per_device: int) -> bool:
    """Whether a device would get an equal share of each minibatch, and a large enough one."""
    config = team.config
    windows = count_windows(config, envs_per_device * len(team.agents))
    if windows % config.minibatches != 0:
        return False
    windows_per_minibatch = windows // config.minibatches
    if windows_per_minibatch % len(team.agents) != 0:
        return False
    if windows_per_minibatch * config.window_length < _MIN_SAMPLES_PER_DEVICE:
        return False
    return not team.may_differ_by_device


def _merged_hyperparameters(
    from_config: Mapping[str, Any], from_hyper: Mapping[str, Any]
) -> dict[str, Any]:
    """One policy's hyperparameters from both sources. Where both have a name, `from_hyper` wins."""
    values = {**from_config, **from_hyper}
    values.pop("extra", None)
    extra = {**from_config.get("extra", {}), **from_hyper.get("extra", {})}
    if extra:
        values["extra"] = extra
    return values


def _as_float32(number: Any) -> Any:
    if isinstance(number, jax.Array):
        return jnp.asarray(number, jnp.float32)
    return np.float32(number)
