"""PPO's update in float64 NumPy, from the papers' equations. It imports nothing from the package.

Gradients are central differences, so no derivation is shared with the trainer either.
"""

import numpy as np
from numpy_muon import NumpyMuon

ACTIVATIONS = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


class NumpyPPO:
    """`settings` has `choices`, how many each discrete element has, or else a Box's `bounds`."""

    def __init__(self, layers, settings, num_envs):
        self.w = {name: np.array(x, np.float64) for name, x in layers.items()}
        self.s = settings
        self.first = {name: np.zeros_like(x) for name, x in self.w.items()}
        self.second = {name: np.zeros_like(x) for name, x in self.w.items()}
        self.adam_steps, self.muon = 0, NumpyMuon()
        self.running = np.zeros(num_envs)
        self.all_returns, self.all_obs = [], []
        self.obs_mean, self.obs_var = 0.0, 1.0
        self.kl_coef = settings["kl_coef"]

    def network(self, role, obs):
        x = np.clip((obs - self.obs_mean) / np.sqrt(self.obs_var + 1e-8), -10, 10)
        trunk = "actor" if self.s["shared"] else role
        for i in range(len(self.s["hidden"])):
            x = x @ self.w[f"{trunk}_{i}.kernel"] + self.w[f"{trunk}_{i}.bias"]
            if self.s["layer_norm"]:
                x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
                x = x * self.w[f"{trunk}_norm_{i}.scale"] + self.w[f"{trunk}_norm_{i}.bias"]
            x = ACTIVATIONS[self.s["activation"]](x)
        return x @ self.w[f"{role}_head.kernel"] + self.w[f"{role}_head.bias"]

    def policy(self, obs, mask):
        """Means and standard deviations, or the probabilities [samples, elements, choices]."""
        out = self.network("actor", obs)
        if "log_std" in self.w:
            low, high = self.s["bounds"]
            half_width = (high - low) / 2
            return low + half_width * (out + 1), half_width * np.exp(self.w["log_std"]) + 0 * out
        choices = self.s["choices"]
        weights = np.zeros((len(out), len(choices), max(choices)))
        for i, (size, stop) in enumerate(zip(choices, np.cumsum(choices), strict=True)):
            allowed = mask[:, stop - size : stop] != 0
            allowed |= ~allowed.any(-1, keepdims=True)
            weights[:, i, :size] = np.exp(out[:, stop - size : stop]) * allowed
        return (weights / weights.sum(-1, keepdims=True),)

    def update(self, rollout, orders, lr):
        s, flat = self.s, lambda x: x.reshape(-1, *x.shape[2:])
        obs, next_obs, reward = (np.float64(rollout[k]) for k in ("obs", "next_obs", "reward"))
        ended = rollout["terminated"] | rollout["truncated"]
        for t in range(len(reward)):
            self.running = s["gamma"] * self.running + reward[t]
            self.all_returns += list(self.running)
            self.running[ended[t]] = 0
        reward = reward / np.sqrt(np.var(self.all_returns) + 1e-8)
        reward = np.clip(reward, -s["reward_clip"], s["reward_clip"])

        value, next_value = (self.network("critic", x)[..., 0] for x in (obs, next_obs))
        advantage = reward + s["gamma"] * next_value * ~rollout["terminated"] - value
        for t in reversed(range(len(reward) - 1)):
            advantage[t] += s["gamma"] * s["gae_lambda"] * advantage[t + 1] * ~ended[t]

        obs, action, value, advantage = map(flat, (obs, rollout["action"], value, advantage))
        mask = flat(rollout["mask"])
        old, reports = self.policy(obs, mask), []
        for rows in orders:
            batch = [x[rows] for x in (obs, mask, action, value, advantage)]
            batch.append([x[rows] for x in old])
            grads = self.gradient(batch)
            norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
            reports.append(self.loss(*batch)[1] | {"grad_norm": norm})
            grads = {k: g * min(1, s["max_grad_norm"] / norm) for k, g in grads.items()}
            if s.get("optimizer") == "muon":
                self.w = self.muon.step(self.w, grads, lr)
            else:
                self.adam(grads, lr)

        metrics = {name: np.mean([r[name] for r in reports]) for name in reports[0]}
        metrics["explained_variance"] = 1 - advantage.var() / (advantage + value).var()
        if s["objective"] == "clip_kl":
            metrics |= {"kl": kl(old, self.policy(obs, mask)).mean(), "kl_coef": self.kl_coef}
            self.kl_coef *= 2 if metrics["kl"] > 1.5 * s["kl_target"] else 1
            self.kl_coef /= 2 if metrics["kl"] < s["kl_target"] / 1.5 else 1
        self.all_obs += list(obs)
        self.obs_mean, self.obs_var = np.mean(self.all_obs, 0), np.var(self.all_obs, 0)
        return metrics

    def loss(self, obs, mask, action, old_value, advantage, old):
        s, new, target = self.s, self.policy(obs, mask), old_value + advantage
        ratio = density(new, action) / density(old, action)
        gain = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        policy = -np.minimum(ratio * gain, np.clip(ratio, 1 - s["clip"], 1 + s["clip"]) * gain)
        if s["objective"] == "clip_kl":
            policy += self.kl_coef * kl(old, new)
        value = self.network("critic", obs)[:, 0]
        near = old_value + np.clip(value - old_value, -s["value_clip"], s["value_clip"])
        report = {
            "policy_loss": policy.mean(),
            "value_loss": np.maximum((value - target) ** 2, (near - target) ** 2).mean() / 2,
            "entropy": entropy(new).mean(),
            "approx_kl": (ratio - 1 - np.log(ratio)).mean(),
            "clip_fraction": (abs(ratio - 1) > s["clip"]).mean(),
        }
        total = report["policy_loss"] + s["value_coef"] * report["value_loss"]
        if "bounds" in s:
            low, high = s["bounds"]
            beyond = (new[0] - np.clip(new[0], low, high)) / self.held_std
            total += s["bounds_coef"] * abs(beyond).sum(-1).mean()
        return total - s["entropy_coef"] * report["entropy"], report

    def gradient(self, batch, step=1e-6):
        if "bounds" in self.s:  # the unit of the bounds' loss, which no gradient passes through
            self.held_std = self.policy(*batch[:2])[1]
        grads = {name: np.zeros_like(x) for name, x in self.w.items()}
        for name, weights in self.w.items():
            for at in np.ndindex(weights.shape):
                original = weights[at]
                for sign in (1, -1):
                    weights[at] = original + sign * step
                    grads[name][at] += sign * self.loss(*batch)[0] / (2 * step)
                weights[at] = original
        return grads

    def adam(self, grads, lr):
        self.adam_steps += 1
        for name, grad in grads.items():
            self.first[name] = 0.9 * self.first[name] + 0.1 * grad
            self.second[name] = 0.999 * self.second[name] + 0.001 * grad**2
            first = self.first[name] / (1 - 0.9**self.adam_steps)
            second = self.second[name] / (1 - 0.999**self.adam_steps)
            self.w[name] -= lr * first / (np.sqrt(second) + 1e-5)


def density(policy, action):
    if len(policy) == 1:
        return np.take_along_axis(policy[0], action.reshape(len(action), -1, 1), -1).prod((1, 2))
    mean, std = policy
    return (np.exp(-(((action - mean) / std) ** 2) / 2) / (std * np.sqrt(2 * np.pi))).prod(-1)


def log(probability):
    return np.log(np.where(probability > 0, probability, 1))


def entropy(policy):
    if len(policy) == 1:
        return -(policy[0] * log(policy[0])).sum((1, 2))
    return np.log(policy[1] * np.sqrt(2 * np.pi * np.e)).sum(-1)


def kl(old, new):
    if len(old) == 1:
        return (old[0] * (log(old[0]) - log(new[0]))).sum((1, 2))
    (mean, std), (new_mean, new_std) = old, new
    return (np.log(new_std / std) + (std**2 + (mean - new_mean) ** 2) / (2 * new_std**2) - 0.5).sum(
        -1
    )
