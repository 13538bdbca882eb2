from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from torchprior.curvature import links
from torchprior.curvature.likelihood import Likelihood


def cox(risk, time):
    at_risk = torch.where(time[None, :] >= time[:, None], risk[None, :, 0], -torch.inf)
    return (at_risk.logsumexp(1) - risk[:, 0]).mean()


def next_token(logits, tokens):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def summed_over_positions(logits, tokens):
    return F.cross_entropy(logits, tokens, reduction="none").sum(1).mean()


def squeezed_error(output, target):
    return ((output.squeeze(1) - target) ** 2).mean()


def masked_error(output, target):
    return F.mse_loss(output[target > 0], target[target > 0])


def values(*shape):
    return lambda: torch.randn(shape)


def labels(classes, *shape):
    return lambda: torch.arange(torch.Size(shape).numel()).view(shape) % classes


def numbers(classes, *shape):
    return lambda: labels(classes, *shape)().float()


WEIGHTS = torch.tensor([1.0, 4.0, 0.5])
# loss, output, target, the number of terms, whether it has a noise to learn
LOSSES = {
    "squared error": (nn.MSELoss(), values(8, 3), values(8, 3), 24, True),
    "in a lambda": (squeezed_error, values(8, 1), values(8), 8, True),
    "halved": (lambda f, y: F.mse_loss(f, y) / 2, values(8, 3), values(8, 3), 24, True),
    "of a logarithm": (lambda f, y: F.mse_loss(f, y.log1p()), values(8), numbers(4, 8), 8, True),
    "summed over columns": (lambda f, y: (f - y).square().sum(1).mean(), values(8, 3), values(8, 3), 8, True),
    "masked": (masked_error, values(8, 3), numbers(2, 8, 3), 12, True),
    "Huber": (nn.HuberLoss(), values(8, 3), values(8, 3), 24, True),
    "in large units": (squeezed_error, values(8, 1), lambda: 1e6 + 1e5 * torch.randn(8), 8, True),
    "Huber, far from 0": (nn.HuberLoss(), values(8), lambda: 50 + torch.randn(8), 8, True),
    "Poisson": (nn.PoissonNLLLoss(), values(8, 2), numbers(5, 8, 2), 16, False),
    "Poisson rates": (nn.PoissonNLLLoss(log_input=False), lambda: torch.rand(8) + 1, numbers(5, 8), 8, False),
    "binary": (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), values(8, 3), numbers(2, 8, 3), 24, False),
    "classes": (F.cross_entropy, values(8, 3), labels(3, 8), 8, False),
    "as many classes as rows": (F.cross_entropy, values(8, 8), labels(8, 8), 8, False),
    "class weights": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), values(8, 3), labels(3, 8), 8, False),
    "soft labels": (F.cross_entropy, values(8, 3), lambda: torch.randn(8, 3).softmax(1), 8, False),
    "ignored": (partial(F.cross_entropy, ignore_index=0), values(6, 3, 4), labels(3, 6, 4), 16, False),
    "next token": (next_token, values(4, 5, 3), labels(3, 4, 5), 16, False),
    "summed over positions": (summed_over_positions, values(6, 3, 4), labels(3, 6, 4), 6, False),
    "tempered": (lambda f, y: F.cross_entropy(f / 2, y), values(6, 3, 4), labels(3, 6, 4), 24, False),
    "Cox": (cox, values(8, 1), values(8), 8, False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_products_and_roots_agree_with_the_dense_hessian(name):
    loss, draw_output, draw_target, terms, has_noise = LOSSES[name]
    likelihood = Likelihood(loss, draw_output() / 1000, draw_target())  # as small as a new model's outputs
    output, target = draw_output(), draw_target()
    expected = torch.autograd.functional.hessian(lambda f: loss(f.view(output.shape), target), output.flatten())
    at, hessian = likelihood.derivatives(output, target)
    basis = torch.eye(output.numel()).view(-1, *output.shape)
    dense, root = (
        torch.stack([product(v).flatten() for v in basis]) for product in (hessian.times, hessian.root_times)
    )
    for found in (dense, root.T @ root):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(hessian.diagonal.flatten(), expected.diagonal(), rtol=1e-4, atol=1e-5)
    assert getattr(likelihood.counts(at, hessian), likelihood.means_over[0]) == pytest.approx(terms)
    assert likelihood.has_noise == has_noise


def test_a_cross_entropy_over_a_large_vocabulary_needs_no_dense_block():
    assert Likelihood(next_token, torch.zeros(2, 3, 30_000), labels(7, 2, 3)()).is_softmax


@pytest.mark.parametrize("loss", [F.cross_entropy, F.binary_cross_entropy_with_logits])
def test_a_trained_classifier_is_read_as_a_new_one_is(loss):
    target = F.one_hot(labels(3, 8)()).float()
    likelihood = Likelihood(loss, output := 400 * target - 200, target)
    assert likelihood.is_classifier and likelihood.is_softmax == (loss is F.cross_entropy)
    assert likelihood.counts(*likelihood.derivatives(output, target)).unmasked == (8 if likelihood.is_softmax else 24)


@pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss, F.poisson_nll_loss, F.binary_cross_entropy_with_logits])
@pytest.mark.parametrize("offset", [-50, 0, 50])
def test_outputs_that_only_happen_to_lie_between_0_and_1_have_no_link(loss, offset):
    assert links.find(loss, torch.rand(8, 1), offset + torch.rand(8, 1)) is links.NONE


@pytest.mark.parametrize(
    ("loss", "output", "target", "message"),
    [
        (nn.MSELoss(reduction="sum"), values(8, 3), values(8, 3), "doubles when the batch does"),
        (lambda f, y: F.cross_entropy(f, y, reduction="sum"), values(8, 3), labels(3, 8), "doubles"),
        (nn.MSELoss(reduction="none"), values(8, 3), values(8, 3), r"one number.*shape \(8, 3\)"),
        (lambda f, y: F.mse_loss(f, y).item(), values(8), values(8), "one number.*float"),
        (nn.L1Loss(), values(8, 3), values(8, 3), "Hessian of zero"),
        (nn.NLLLoss(), lambda: torch.randn(8, 3).log_softmax(1), labels(3, 8), "Hessian of zero.*CrossEntropyLoss"),
        (lambda f, y: F.mse_loss(f.detach(), y), values(8), values(8), "cannot differentiate"),
        (lambda f, y: (f - y).square().log1p().mean(), values(32), values(32), "indefinite"),
        (lambda f, y: F.gaussian_nll_loss(f[:, 0], y, f[:, 1].exp()), values(8, 2), values(8), "indefinite"),
        (lambda f, y: F.mse_loss(f, y).sqrt(), values(8, 3), values(8, 3), "root of a squared error"),
        (F.mse_loss, values(8, 1), values(8), "would broadcast"),
        (lambda f, y: (f - y).square().mean(), values(8), values(8, 1), "would broadcast"),
        (F.mse_loss, values(8, 3), values(8, 1), "would broadcast"),
        (F.mse_loss, values(8, 3), values(8, 2), r"fails on an output of shape \(8, 3\)"),
        (F.mse_loss, values(8), lambda: torch.full((8,), torch.nan), "not finite"),
        (lambda f, y: F.cross_entropy(f / 2, y), values(2, 5000), labels(3, 2), "mixes 5,000 outputs"),
    ],
)
def test_what_is_no_mean_likelihood_is_refused(loss, output, target, message):
    with pytest.raises(ValueError, match=message):
        Likelihood(loss, output(), target())
