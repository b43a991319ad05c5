import jax
import numpy as np
import pytest
from helpers import KEY, Noise, small
from scipy import stats

import purejaxppo as pj
from purejaxppo.kernels.shuffle import permutation


def many_orders(n, count):
    return np.asarray(jax.vmap(lambda key: permutation(key, n))(jax.random.split(KEY, count)), int)


@pytest.mark.parametrize("n", [1, 2, 7, 512, 65_537])
def test_each_sample_is_dealt_once(n):
    assert (np.sort(many_orders(n, 3)) == np.arange(n)).all()


def test_every_order_of_four_is_equally_likely():
    _, counts = np.unique(many_orders(4, 24_000), axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("gap", [1, 4, 256])
def test_neighbours_land_independently(gap):
    """Under an affine permutation, the second difference would always be 0."""
    orders = many_orders(1024, 4096)
    second_difference = (orders[:, 0] - 2 * orders[:, gap] + orders[:, 2 * gap]) % 1024
    assert stats.chisquare(np.bincount(second_difference // 16, minlength=64)).pvalue > 0.001


def test_a_minibatch_draws_from_the_whole_rollout():
    early = (many_orders(512, 2000)[:, :128] < 256).sum(1)
    expected = stats.hypergeom(512, 256, 128)
    assert early.mean() == pytest.approx(expected.mean(), abs=0.4)
    assert early.std() == pytest.approx(expected.std(), rel=0.06)


@pytest.mark.parametrize("minibatches", [5, 32, 64])
def test_a_split_that_drops_or_isolates_samples_offers_values_that_work(minibatches):
    with pytest.raises(pj.UsageError, match="Values that work: 1, 2, 4, 8, 16"):
        pj.PPO(Noise(), small(minibatches=minibatches))
