"""The trainer."""

import math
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
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.teams import form_teams
from purejaxppo.trainer.weights import fitted, weights_of

# Below this, a device waits longer for the others than it works on its share of a minibatch.
_FEWEST_SAMPLES_A_DEVICE = 256


class Trainer:
    """The algorithm that `config` names, in one environment. It holds no state, and is pure.

    So each method can go under `jax.jit`, and under `jax.vmap` over keys, `Hyper` and `env_params`.

    Args:
        env: An id for `make`, an environment from a supported library, your own `Env`, or a
            function that builds one.
        config: The settings that shape the program. Without it, the defaults.
        strict: Refuse what would train the wrong thing, such as a mask that nothing obeys. A stored
            run whose task is unchanged goes on without this, as it was begun.

    Attributes:
        env: The environment, as an `Env`.
        config: The settings.
    """

    ALGORITHM: ClassVar = algorithms.DEFAULT

    def __init__(self, env: Any, config: Config | None = None, *, strict: bool = True) -> None:
        self._is_strict = strict
        checks.check_type("config", config, Config)
        given = {"algorithm": self.ALGORITHM} | (config.given if config else {})
        if type(self) is not Trainer and given["algorithm"] in {*algorithms.BUILT_IN} - {
            self.ALGORITHM
        }:
            raise UsageError(f"config is for {given['algorithm']}, but this is {self.ALGORITHM}.")
        # Spaces and limits are read as plain numbers, also where this is called inside `jit`.
        with jax.core.eval_context():
            self._has_central_critic = given.get("central_critic", False)
            self.env = self.adapted(env)
            self.envs = self.fixed_envs = vectorise(self.env)
            self.check_environment(self.envs)
            if self.envs.on_host and self.env.size:
                given.setdefault("num_envs", self.env.size)
            self.config = Config(**given)
            if self.envs.on_host and self.config.num_envs > (self.env.size or math.inf):
                self.refuse(self.env.too_few(self.config.num_envs))
            self.teams = form_teams(self.envs, self.config)
            for team in self.teams.values():
                for fault in checks.why_it_cannot_learn(team.config, team.model, team.agents):
                    self.refuse(fault)
            if self.config.randomize:
                self.envs = RandomizedVectorEnv(self.env, self.config.randomize)
            iteration = self._iteration = Iteration(self.envs, self.teams, self.config, self.refuse)
            declared.check_schedule(self.teams, self.config.schedule, self.refuse)
        self.schedule, self.opponents = iteration.schedule, iteration.opponents
        self.reads = iteration.reads  # the names in `extra` that a traced step has asked for
        self.env_source = env if isinstance(env, str) else self.env  # an id can be stored
        self.metric_prefixes = [f"{name}/" * self.envs.is_multi_agent for name in self.teams]

        # Called without a user's jit, these still compile once and not at every call.
        # `debugging` is an argument only since `jit` doesn't trace again when that flag changes.
        self._jitted_init = jax.jit(self.choosing_kernels()(iteration.first_state))
        self._jitted_step = jax.jit(self._step, static_argnames=("axis_name", "debugging"))
        # JAX would keep the program of a bare `scan` for good, and compile it anew at each call.
        self._jitted_train = jax.jit(self._train, static_argnames="debugging")
        self._jitted_play = jax.jit(
            self._play, static_argnames=("envs", "count", "greedy", "max_steps", "debugging")
        )

    def refuse(self, fault: str) -> None:
        """For what would train the wrong thing. It passes unless the trainer is `strict`."""
        if self._is_strict:
            raise UsageError(fault)

    def check_environment(self, envs: VectorEnv) -> None:
        if envs.on_host:
            envs.env.is_strict = self._is_strict
        for fault in envs.faults:
            self.refuse(fault)

    def adapted(self, env: Any) -> Any:
        """Any environment as an `Env` that shows what these settings need."""
        env = adapt(env)
        asks_for_state = self._has_central_critic and isinstance(env, HostAdapter)
        return env.with_global_state() if asks_for_state else env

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
        env_params = self.envs.default_params if env_params is None else env_params
        state = self._jitted_init(checks.as_key(key), self._complete(hyper or Hyper()), env_params)
        learners = dict(state.learners)
        for name, team in () if policy is None else self.teams.items():
            weights = weights_of(policy, name)._replace(is_own=True)
            learners[name] = with_parts(learners[name], fitted(weights, team))
        return state.replace(learners=learners)

    def step(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """One iteration: a rollout and its updates.

        Args:
            state: From `init`, or from the last `step`.

        Returns:
            The next state, and each metric by name as a scalar.
        """
        state = state.replace(hyper=self._complete(state.hyper))
        if any(
            team.anneals(state.hyper) and not team.config.frozen for team in self.teams.values()
        ):
            checks.check_within_the_run(state, self.config)
        result = self.step_across_devices(state, ())
        self.reads.refuse_unread(self.extra_names(state.hyper))
        return result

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
        envs, params = self.envs, self.schedule.final_params(state.env_params, state.hyper)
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
        how = count, greedy, max_steps, is_debugging()
        return self._jitted_play(envs, state.learners, params, key, *how)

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
            team = self.teams[name]
            stats = own.return_stats if team.config.normalize_reward else Moments.start()
            params = {part: x for part, x in own.params.items() if part != "extensions"}
            policies[name] = Policy(params, own.obs_stats, stats, team.model, team.agents)
        return JointPolicy(policies) if self.envs.is_multi_agent else policies.popitem()[1]

    def describe(self) -> str:
        """What was built for each part of the spaces, as text to print."""
        if not self.envs.is_multi_agent:
            return describe_model(next(iter(self.teams.values())).model)
        return "\n\n".join(
            f"policy {name} ({', '.join(team.agents)})\n{describe_model(team.model)}"
            for name, team in self.teams.items()
        )

    def extra_names(self, hyper: Hyper) -> set[str]:
        own = map(settings.own_name, (*named_parts(hyper), *self.config.schedule))
        return {name.removeprefix("extra.") for name in own if name.startswith("extra.")}

    def splits_into(self, devices: int) -> bool:
        """Whether each device would get whole environments, and a fair share of each minibatch."""
        envs, remainder = divmod(self.config.num_envs, devices)
        for team in self.teams.values() if devices > 1 else ():
            config = team.config
            windows, odd = divmod(
                count_windows(config, envs * len(team.agents)), config.minibatches
            )
            is_fair = windows * config.window_length >= _FEWEST_SAMPLES_A_DEVICE
            if (
                remainder
                or odd
                or windows % len(team.agents)
                or not is_fair
                or team.may_differ_by_device
            ):
                return False
        return True

    def choosing_kernels(self) -> Any:
        """A context in which a CPU uses the compiler as far as the settings let it."""
        compiles = all(team.config.kernels != "plain" for team in self.teams.values())
        return choosing(compiles=compiles, compiles_environment=self.config.physics != "vmap")

    def _train(self, state: TrainState, debugging: bool) -> tuple[TrainState, Metrics]:
        return jax.lax.scan(lambda s, _: self.step(s), state, length=self.config.iterations)

    def _step(
        self, state: TrainState, axis_name: AxisName, debugging: bool
    ) -> tuple[TrainState, Metrics]:
        step = self.choosing_kernels()(partial(self._iteration.step, axis_name=axis_name))
        return for_each_platform(step, calls_host=self.envs.on_host)(state)

    def _play(
        self, envs: VectorEnv, learners: PyTree, params: PyTree, key: jax.Array, count: int,
        greedy: bool, max_steps: int | None, debugging: bool,
    ) -> Scores:  # fmt: skip
        envs = self.opponents.fixed(envs)
        player = Player(envs, self.teams, greedy)
        in_rounds = partial(scores_in_rounds, player, simulators=self.config.num_envs)
        play: Any = in_rounds if envs.on_host else player.scores
        scores = self.choosing_kernels()(partial(play, count=count, max_steps=max_steps))
        return for_each_platform(scores, calls_host=envs.on_host)(learners, params, key)

    def _complete(self, hyper: Hyper) -> Hyper:
        """Add the defaults, and the values in `Config.policies`, beneath those in `Hyper`.

        All become float32, so that however a number was written, it needs no new compilation.
        """
        hyper = hyper.completed(self.config.algorithm)
        checks.check_hyper(hyper, list(self.teams))
        own: dict[str, Any] = {}
        for name, team in self.teams.items():
            layers: Any = team.own_hyper, hyper.policies.get(name, {})
            extra = {key: x for layer in layers for key, x in layer.get("extra", {}).items()}
            own[name] = {key: x for layer in layers for key, x in layer.items() if key != "extra"}
            own[name] |= {"extra": extra} if extra else {}
        hyper = hyper.with_values(policies={name: values for name, values in own.items() if values})
        declared.check_hyper(self.teams, hyper, self.refuse)
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.float32) if isinstance(x, jax.Array) else np.float32(x),
            hyper,
        )


class PPO(Trainer):
    """A `Trainer` for proximal policy optimisation, or for a copy of its file."""


class PQN(Trainer):
    """A `Trainer` for the parallelised Q-network, or for a copy of its file."""

    ALGORITHM = "pqn"


class SAC(Trainer):
    """A `Trainer` for soft actor-critic, or for a copy of its file."""

    ALGORITHM = "sac"


class REPPO(Trainer):
    """A `Trainer` for relative entropy pathwise policy optimisation, or for a copy of its file."""

    ALGORITHM = "reppo"
