"""Muon in float64 NumPy, for one network. It imports neither the package nor optax.

A matrix steps along its Nesterov momentum, orthogonalised. Any other array takes NAdam's step.
"""

import numpy as np


def orthogonalised(matrix):
    """Five Newton–Schulz steps, as the polynomial that they apply to each singular value."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / (np.linalg.norm(values) + 1e-8)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values) @ right


class NumpyMuon:
    def __init__(self):
        self.steps, self.first, self.second = 0, {}, {}

    def step(self, weights, grads, lr):
        self.steps += 1
        return {name: x - lr * self.direction(name, grads[name]) for name, x in weights.items()}

    def direction(self, name, grad):
        beta, t = 0.95 if grad.ndim == 2 else 0.9, self.steps
        self.first[name] = beta * self.first.get(name, 0) + (1 - beta) * grad
        ahead = beta * self.first[name] / (1 - beta ** (t + 1)) + (1 - beta) * grad / (1 - beta**t)
        if grad.ndim == 2:
            inputs, outputs = grad.shape
            return np.sqrt(max(1, outputs / inputs)) * orthogonalised(ahead)
        self.second[name] = 0.999 * self.second.get(name, 0) + 0.001 * grad**2
        return ahead / (np.sqrt(self.second[name] / (1 - 0.999**t)) + 1e-8)
