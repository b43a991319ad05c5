"""One update of PQN, SAC and REPPO in float64 NumPy. Gradients are finite differences."""

import numpy as np


def gradient(loss, weights):
    found = {}
    for name, x in weights.items():
        found[name] = np.zeros(x.shape)
        for at in np.ndindex(x.shape):
            step = np.zeros(x.shape)
            step[at] = 1e-6
            ends = loss(weights | {name: x + step}), loss(weights | {name: x - step})
            found[name][at] = (ends[0] - ends[1]) / 2e-6
    return found


def descend(loss, weights, lr):
    return {name: weights[name] - lr * x for name, x in gradient(loss, weights).items()}


def network(w, layer, norm, head, x):
    """One hidden layer, with LayerNorm before tanh."""
    x = x @ w[f"{layer}.kernel"] + w[f"{layer}.bias"]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    x = np.tanh(x * w[f"{norm}.scale"] + w[f"{norm}.bias"])
    return x @ w[f"{head}.kernel"] + w[f"{head}.bias"]


def pqn_update(w, data, gamma, trace_decay, lr, agents=1):
    """`data` is [steps, rows]. With `agents`, the rows of each team are summed first, as in VDN."""

    def q_values(w, obs):
        return network(w, "actor_0", "actor_norm_0", "q_head", obs["x"])

    def team(x):
        return x.reshape(len(x), -1, agents).sum(-1)

    best = team(
        np.where(data["next_obs"]["action_mask"], q_values(w, data["next_obs"]), -np.inf).max(-1)
    )
    rewards, returns = team(data["reward"]), np.zeros(best.shape)
    for t, row in reversed(list(np.ndindex(best.shape))):
        later = best[t, row]
        if data["terminated"][t, row * agents]:
            later = 0
        elif not data["truncated"][t, row * agents] and t + 1 < len(best):
            later = (1 - trace_decay) * later + trace_decay * returns[t + 1, row]
        returns[t, row] = rewards[t, row] + gamma * later

    def loss(w):
        q = np.take_along_axis(q_values(w, data["obs"]), data["action"][..., None], -1)[..., 0]
        return 0.5 * np.mean((team(q) - returns) ** 2)

    return descend(loss, w, lr), loss(w)


def sac_update(actor, critics, targets, log_alpha, batch, noise, bounds, gamma, tau, lr):
    low, high = bounds
    alpha, stored = np.exp(log_alpha), 2 * (batch["action"] - low) / (high - low) - 1

    def sample(w, obs, noise):
        mean, log_std = np.split(network(w, "actor_0", "actor_norm_0", "actor_head", obs), 2, -1)
        action = np.tanh(mean + np.exp(log_std) * noise)
        gaussian = -0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi)
        return action, (gaussian - np.log(1 - action**2)).sum(-1)

    def both_q(w, obs, action):
        own = ({name.removeprefix("params."): x[i] for name, x in w.items()} for i in (0, 1))
        inputs = np.hstack([obs, action])
        return np.array(
            [network(x, "hidden_0", "hidden_norm_0", "head", inputs)[:, 0] for x in own]
        )

    action, log_prob = sample(actor, batch["next_obs"], noise[0])
    soft_value = both_q(targets, batch["next_obs"], action).min(0) - alpha * log_prob
    y = batch["reward"] + gamma ** batch["steps"] * ~batch["terminated"] * soft_value
    critics = descend(
        lambda w: 0.5 * ((both_q(w, batch["obs"], stored) - y) ** 2).mean(1).sum(), critics, lr
    )

    def actor_loss(w):
        action, log_prob = sample(w, batch["obs"], noise[1])
        return np.mean(alpha * log_prob - both_q(critics, batch["obs"], action).min(0))

    log_prob, target_entropy = sample(actor, batch["obs"], noise[1])[1], -len(low)
    log_alpha -= lr * -alpha * np.mean(log_prob + target_entropy)
    targets = {name: (1 - tau) * x + tau * critics[name] for name, x in targets.items()}
    return descend(actor_loss, actor, lr), critics, targets, log_alpha


def reppo_update(actor, critic, log_weights, data, noises, gamma, trace_decay, kl_limit, lr, steps):
    """`data` is [steps, rows], with scaled rewards. All of it is one minibatch, `steps` times.

    `noises` has the draws for the next actions, and then those for each step of the actor.
    """
    critic = {name.removeprefix("params."): x for name, x in critic.items()}
    centres = np.linspace(-np.arcsinh(20), np.arcsinh(20), len(critic["head.bias"]))

    def gaussian(w, obs):
        mean, log_std = np.split(network(w, "actor_0", "actor_norm_0", "actor_head", obs), 2, -1)
        return mean, np.exp(log_std) + 0.1

    def sample(w, obs, noise):
        mean, std = gaussian(w, obs)
        action = np.tanh(mean + std * noise)
        density = np.exp(-0.5 * noise**2) / (std * np.sqrt(2 * np.pi) * (1 - action**2))
        return action, np.log(density).sum(-1)

    def probabilities(w, obs, action):
        inputs = np.concatenate([obs, action], -1)
        odds = np.exp(network(w, "hidden_0", "hidden_norm_0", "head", inputs))
        return odds / odds.sum(-1, keepdims=True)

    next_action, next_log_prob = sample(actor, data["next_obs"], noises[0])
    next_q = probabilities(critic, data["next_obs"], next_action) @ np.sinh(centres)
    returns = np.zeros(next_q.shape)
    for t, row in reversed(list(np.ndindex(returns.shape))):
        later = next_q[t, row]
        if not data["truncated"][t, row] and t + 1 < len(returns):
            later = (1 - trace_decay) * later + trace_decay * returns[t + 1, row]
        later -= np.exp(log_weights[0]) * next_log_prob[t, row]
        returns[t, row] = data["reward"][t, row] + gamma * later * ~data["terminated"][t, row]
    distances = (np.arcsinh(returns)[..., None] - centres) / (0.75 * (centres[1] - centres[0]))
    histograms = np.exp(-0.5 * distances**2) / np.exp(-0.5 * distances**2).sum(-1, keepdims=True)
    old_mean, old_std = gaussian(actor, data["obs"])

    def kl_from_old(w):
        mean, std = gaussian(w, data["obs"])
        spread = (old_std**2 + (old_mean - mean) ** 2) / (2 * std**2)
        return (np.log(std / old_std) + spread - 0.5).sum(-1)

    def critic_loss(w):
        return -np.mean(
            (histograms * np.log(probabilities(w, data["obs"], data["action"]))).sum(-1)
        )

    beyond_shares = []
    for noise in noises[1 : 1 + steps]:
        critic = descend(critic_loss, critic, lr)
        (alpha, beta), is_within = np.exp(log_weights), kl_from_old(actor) < kl_limit

        def actor_loss(w, noise=noise, critic=critic, alpha=alpha, beta=beta, is_within=is_within):
            action, log_prob = sample(w, data["obs"], noise)
            q = probabilities(critic, data["obs"], action) @ np.sinh(centres)
            return np.mean(np.where(is_within, alpha * log_prob - q, beta * kl_from_old(w)))

        entropy = -sample(actor, data["obs"], noise)[1].mean()
        excesses = -0.5 * noise.shape[-1] - entropy, kl_from_old(actor).mean() - kl_limit
        log_weights = log_weights + 0.01 * np.array(excesses)
        actor = descend(actor_loss, actor, lr)
        beyond_shares.append(1 - is_within.mean())
    return actor, {f"params.{name}": x for name, x in critic.items()}, log_weights, beyond_shares


def n_step_transition(data, t, row, steps, gamma):
    """From `data` [steps, rows]: the reward, the last step's index, and how many steps it spans."""
    reward, last = data["reward"][t, row], t
    while last + 1 < min(t + steps, len(data["reward"])):
        if data["terminated"][last, row] or data["truncated"][last, row]:
            break
        last += 1
        reward += gamma ** (last - t) * data["reward"][last, row]
    return reward, last, last - t + 1
