"""``EvidenceTuner``: MacKay's update for the scale of Gaussian priors."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchprior.attachment import Priors, terms_of
from torchprior.core.state import check_format
from torchprior.core.term import Term
from torchprior.core.terms import whole_number
from torchprior.curvature.likelihood import Likelihood
from torchprior.priors.gaussian import GaussianPrior
from torchprior.tuning import ranks
from torchprior.tuning.survey import Survey

FORMAT = 1  # of the saved state
UPDATES = 8  # They are spread from 10% to 80% of the epochs, which leaves time to settle.
START = (1e-3, 1e-2)  # the range of the first precision, times the weights' mean square
FIRST_CHANGE, CHANGE = 1e4, 4.0  # the most by which one update moves a strength


class EvidenceTuner:
    r"""Learns the scale of each Gaussian prior, and ``mse_noise``, from the training data in one run.

    The update is :math:`1 / \sigma^2 = \gamma / \lVert w - \mu \rVert^2`, where :math:`\gamma` is the number of
    parameters that the data determine. It covers each Gaussian prior that has one number as its scale or
    strength. It starts them weak, between 10 and 32 times as wide as the weights, so that none can kill the
    network before the first update.

    Args:
        priors: From :func:`attach`, with a ``dataset_size``.
        loss_fn: A mean-reduced ``MSELoss``, ``CrossEntropyLoss`` or ``BCEWithLogitsLoss``, or its functional form.
        loader: The training batches.
        epochs: The length of the run. Call :meth:`step` after each epoch, on every rank.
        forward: ``forward(model, batch) -> (output, target)``, for batches other than ``(input, target)``.

    Attributes:
        history: A dict per update: ``epoch``, ``effective_parameters``, ``mse_noise``, and ``scale`` and
            ``strength`` under the name of each prior's first parameter.

    Example:
        >>> from torchprior import attach
        >>> x = torch.randn(500, 20)
        >>> y = x @ torch.tensor([[0.5], [-0.5]] * 10) + 0.2 * torch.randn(500, 1)
        >>> model = nn.Linear(20, 1, bias=False)
        >>> priors = attach(model, GaussianPrior(scale=100.0), dataset_size=500)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        >>> tuner = EvidenceTuner(priors, nn.MSELoss(), [(x, y)], epochs=50)
        >>> for epoch in range(50):
        ...     optimizer.zero_grad()
        ...     (nn.functional.mse_loss(model(x), y) + priors.penalty()).backward()
        ...     optimizer.step()
        ...     tuner.step()
        >>> round(tuner.history[-1]["scale"]["weight"], 1), round(tuner.history[-1]["mse_noise"], 1)
        (0.5, 0.2)
    """

    def __init__(
        self,
        priors: Priors,
        loss_fn: Callable[..., Tensor],
        loader: Iterable,
        *,
        epochs: int,
        forward: Callable[[nn.Module, Any], tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        self._attached = attached = terms_of(priors)
        self._epochs, self._epoch = whole_number("epochs", epochs), 0
        self.history: list[dict[str, Any]] = []
        likelihood = Likelihood(loss_fn)
        self._regression = likelihood.kind == "mse"
        ranks.refuse_shards(attached, "EvidenceTuner")
        if attached.dataset_size is None:
            raise ValueError("EvidenceTuner needs the size of the data. Pass dataset_size= to attach.")
        if attached.mse_noise is not None and not self._regression:
            raise ValueError("mse_noise declares that the loss is mse_loss, and it is not. Leave mse_noise out.")
        self._groups: dict[str, list[Term]] = {}
        firsts: dict[int, str] = {}
        for term in filter(_is_tunable, attached):
            self._groups.setdefault(firsts.setdefault(term.source, term.name), []).append(term)
        if not self._live():
            raise ValueError(
                "EvidenceTuner has no prior to tune. Attach to trainable parameters a GaussianPrior with one "
                "number above 0 as its scale or strength."
            )
        self._survey = Survey(attached, likelihood, loader, forward, epochs / len(self._schedule()))
        if others := [term for term in attached.live() if not _is_tunable(term)]:
            warnings.warn(
                f"EvidenceTuner tunes only Gaussian priors with one scale. {others[0].parts[0].prior!r} on "
                f"{others[0].name!r}, and any others, keep their strengths.",
                stacklevel=2,
            )
        for name, terms in self._live().items():
            if square := sum(float(t.param.detach().float().square().sum()) for t in terms):
                natural = self._unit() * sum(t.param.numel() for t in terms) / square
                self._set(name, min(max(self._strength(name), START[0] * natural), START[1] * natural))

    def _schedule(self) -> set[int]:
        return {max(1, round(self._epochs * (0.1 + 0.7 * i / (UPDATES - 1)))) for i in range(UPDATES)}

    def _live(self) -> dict[str, list[Term]]:
        groups = {name: [t for t in terms if t.param.requires_grad] for name, terms in self._groups.items()}
        return {name: terms for name, terms in groups.items() if terms}

    def _unit(self) -> float:
        assert self._attached.unit is not None
        return self._attached.unit

    def _strength(self, name: str) -> float:
        return float(self._groups[name][0].parts[0].strength)

    def _set(self, name: str, strength: float) -> None:
        for term in self._groups[name]:
            self._attached.set_strength(term, 0, strength)

    def step(self) -> None:
        """Count an epoch, and update the priors if it is time. The model is left as it was found."""
        if self._epoch + 1 in self._schedule() and self._live():
            self._update()
        self._epoch += 1

    def _update(self) -> None:
        attached, groups = self._attached, self._live()
        attached.check_model()
        squares = torch.tensor([sum(float(t.distance().square().sum()) for t in terms) for terms in groups.values()])
        mean = ranks.total(squares) / ranks.count()
        if ranks.total(((squares - mean).abs() > 1e-4 * mean).sum()):
            raise RuntimeError("The ranks hold different weights. EvidenceTuner needs copies of one model, as in DDP.")
        found = self._survey.measure(list(groups.values()), self._epoch)
        if not math.isfinite(sum(found.gammas) + found.squared_error + mean.sum()):
            warnings.warn("The model's outputs are not finite, so EvidenceTuner leaves the priors alone.", stacklevel=3)
            return
        if self._regression and found.squared_error > 0:
            size = attached.dataset_size or 1
            attached.set_mse_noise(math.sqrt(found.squared_error / max(size - sum(found.gammas), 0.05 * size)))
        bound = CHANGE if self.history else FIRST_CHANGE
        for name, gamma, square, effect in zip(groups, found.gammas, mean.tolist(), found.effects, strict=False):
            if square > 0 and gamma > 0:
                # MacKay's update takes the curvature as fixed, and leaves a separable classifier underconfident.
                # The evidence's full gradient leaves it overconfident. Halfway between them predicts best.
                old, new = self._strength(name), self._unit() * gamma * (1 - found.separation / 2) / square
                # Weights whose size does not reach the output, as before a normalisation, would shrink for ever.
                self._set(name, min(max(new, old / bound), old * (1 if effect < 0.02 else bound)))
        strengths = {name: self._strength(name) for name in self._groups}
        self.history.append(
            {
                "epoch": self._epoch + 1,
                "effective_parameters": sum(found.gammas),
                "mse_noise": attached.mse_noise,
                "scale": {name: math.sqrt(self._unit() / strength) for name, strength in strengths.items()},
                "strength": strengths,
            }
        )

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as plain data."""
        return {
            "kind": "EvidenceTuner",
            "format": FORMAT,
            "epoch": self._epoch,
            "strength": {name: self._strength(name) for name in self._groups},
            "mse_noise": self._attached.mse_noise,
            "history": copy.deepcopy(self.history),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state, and give the priors the strengths that it had reached."""
        check_format(state, "EvidenceTuner", FORMAT, ("epoch", "strength", "mse_noise", "history"))
        if state["strength"].keys() != self._groups.keys():
            raise ValueError(
                f"This state tunes the priors on {list(state['strength'])}, and this tuner those on "
                f"{list(self._groups)}. Nothing was loaded. Attach the priors as in the saved run."
            )
        for name, strength in state["strength"].items():
            self._set(name, strength)
        self._epoch = state["epoch"]
        self._attached.set_mse_noise(state["mse_noise"])
        self.history = copy.deepcopy(state["history"])


def _is_tunable(term: Term) -> bool:
    prior = term.parts[0].prior
    if len(term.parts) > 1 or not isinstance(prior, GaussianPrior):
        return False
    return isinstance(prior.strength if prior.scale is None else prior.scale, float) and _is_positive(
        term.parts[0].strength
    )


def _is_positive(strength: Any) -> bool:
    return isinstance(strength, float) and strength > 0
