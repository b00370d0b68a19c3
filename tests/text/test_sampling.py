import numpy as np
import pytest

from gearline.text.sampling import Sampler, Sampling, largest


def probabilities(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    """By the definitions, with a full sort."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    kept = (np.cumsum(weights) - weights < top_p * weights.sum()) & (weights >= min_p)
    result = np.zeros(len(logits))
    result[order[kept]] = weights[kept] / weights[kept].sum()
    return result


@pytest.mark.parametrize("size", [40, 5000])
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.5}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 12, "top_p": 0.8, "min_p": 0.1}],
    ids=str,
)
def test_tokens_are_drawn_with_the_right_probabilities(size, settings):
    logits, draws = np.random.default_rng(size).normal(0, 3, size).astype(np.float32), 2000
    sampler, want = Sampler(Sampling.of({"seed": 1, **settings}, {}), []), probabilities(logits, **settings)
    got = np.bincount([sampler.pick(logits.copy()) for _ in range(draws)], minlength=size) / draws
    assert not got[want == 0].any()
    assert abs(np.cumsum(got - want)).max() < 1.95 / draws**0.5  # Kolmogorov's bound for a chance of 0.001
    assert got[want > 0.01].all()


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, [0, 0, 0, 0]),
        ({"repetition_penalty": 2}, [1, 2, 0, 0]),  # which counts the prompt
        ({"presence_penalty": 2}, [0, 1, 2, 0]),  # which does not
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0]),
        ({"logit_bias": {3: 6}}, [3, 3, 3, 3]),
        ({"top_p": 0, "temperature": 9}, [0, 0, 0, 0]),
    ],
    ids=str,
)
def test_penalties(settings, tokens):
    sampler = Sampler(Sampling(**settings), [0])
    assert [sampler.pick(np.float32([4, 3, 2.5, -1])) for _ in tokens] == tokens


def test_what_only_sampling_uses_turns_it_on():
    assert [Sampling.of(given, {}).temperature for given in ({}, {"top_k": 3}, {"seed": None})] == [0, 1, 0]
    assert Sampling.of({"seed": 1}, {"temperature": 0.7}).temperature == 0.7


@pytest.mark.parametrize("count", [1, 7, 20, 9000])
def test_the_largest_come_in_order_with_ties_by_place(count):
    x = np.random.default_rng(0).integers(0, 900, 8011).astype(np.float32)
    x[-1] = 1000
    np.testing.assert_array_equal(largest(x, count), np.argsort(-x, kind="stable")[:count])
