"""``EvidenceTuner``: MacKay's update for the scale of Gaussian priors."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from torchprior.attachment import Priors, bears_any_strength
from torchprior.core.state import check_format
from torchprior.core.term import Term
from torchprior.core.terms import Terms
from torchprior.curvature.baseline import Baseline
from torchprior.curvature.objective import Objective
from torchprior.kernels.batch import widened
from torchprior.priors.gaussian import GaussianPrior
from torchprior.tuning import lifecycle, mackay
from torchprior.tuning.survey import Survey, Tuned

FORMAT = 3  # of the saved state
UPDATES = 8  # Each needs time in between for the weights to follow.
FIRST, LAST = 0.1, 0.8  # The updates are spread between these shares of the epochs, which leaves time to settle.
COST = 0.5  # of all measurements together, as a share of the training's
START = 18  # Priors start this many times as wide as the weights, so that none can kill a network that is untrained.


class EvidenceTuner:
    r"""Learns the scale of each Gaussian prior, and ``mse_noise``, from the training data in one run.

    The update is :math:`1 / \sigma^2 = \gamma / \lVert w - \mu \rVert^2`, where :math:`\gamma` is the number of
    parameters that the data determine. It covers each Gaussian prior that has one number as its scale or
    strength. It starts them weak, whatever that number, so that none can kill the network before the first update.

    Args:
        priors: From :func:`attach`, with a ``dataset_size``.
        loss_fn: The training loss, as ``loss_fn(output, target)``: a squared error, or any mean negative
            log-likelihood that is smooth and convex in the output.
        loader: The training batches.
        epochs: The length of the run. Call :meth:`step` after each epoch, on every rank.
        forward: ``forward(model, batch) -> (output, target)``, for batches other than ``(input, target)``.

    Attributes:
        history: A dict per update: ``epoch``, the training ``loss``, ``effective_parameters``, ``mse_noise``, and
            ``scale`` and ``strength`` under the name of each prior's first parameter. A squared error's ``loss``
            may leave out the part that is due to the optimizer's last jumps.

    Example:
        >>> import torch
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
        terms = lifecycle.whole_terms(priors, "EvidenceTuner")
        self._priors, self._terms, self._schedule = priors, terms, lifecycle.schedule(epochs, UPDATES, FIRST, LAST)
        self._epoch = 0
        self.history: list[dict[str, Any]] = []
        if terms.dataset_size is None:
            raise ValueError("EvidenceTuner needs the size of the data. Pass dataset_size= to attach.")
        self._tuned = _tunable_priors(terms)
        fixed = [(t, part) for t in terms.live() for i, part in enumerate(t.parts) if not _is_tunable(t, i)]
        if not self._live():
            raise ValueError(
                "EvidenceTuner has no prior to tune. Attach to stored, trainable parameters a GaussianPrior with one "
                "number above 0 as its scale or strength."
            )
        objective = Objective(terms.model, loss_fn, loader, forward, terms.dataset_size)
        self._has_noise = objective.likelihood.has_noise
        if terms.mse_noise is not None and not self._has_noise:
            raise ValueError("mse_noise declares that the loss is a squared error, and it is not. Leave mse_noise out.")
        self._survey = Survey(terms, objective, COST * epochs / len(self._schedule))
        if fixed:
            warnings.warn(
                f"EvidenceTuner tunes only Gaussian priors with one scale, on stored weights. {fixed[0][1].prior!r} "
                f"on {fixed[0][0].name!r}, and any others, keep the scale or strength that you gave them.",
                stacklevel=2,
            )
        self._start_weak()

    @property
    def _unit(self) -> float:
        assert self._terms.unit is not None
        return self._terms.unit

    def _live(self) -> dict[str, Tuned]:
        """Return the priors that are on trainable weights, with those weights alone."""
        live = {name: [t for t in prior.terms if t.param.requires_grad] for name, prior in self._tuned.items()}
        return {name: Tuned(terms, self._tuned[name].index) for name, terms in live.items() if terms}

    def _set(self, name: str, strength: float) -> None:
        for term in self._tuned[name].terms:
            self._terms.set_strength(term, self._tuned[name].index, strength)

    def _start_weak(self) -> None:
        for name, prior in self._live().items():
            if prior.strength != prior.terms[0].stated[prior.index].strength:
                continue  # The priors have loaded the state of a run that is under way.
            square = sum(float(widened(term.param.detach()).square().sum()) for term in prior.terms)
            if 0 < square < math.inf:
                self._set(name, self._unit * sum(term.param.numel() for term in prior.terms) / square / START**2)

    def step(self) -> None:
        """Count an epoch, and update the priors if it is time. The model is left as it was found."""
        if self._epoch + 1 in self._schedule and (live := self._live()):
            self._update(live)
        self._epoch += 1

    def _update(self, live: Mapping[str, Tuned]) -> None:
        terms = self._terms
        terms.check_model()
        found = self._survey.measure(list(live.values()), self._epoch)
        if not found.is_finite():
            warnings.warn("The model's outputs are not finite, so EvidenceTuner leaves the priors alone.", stacklevel=3)
            return
        if self._has_noise and found.loss > 0:
            assert terms.dataset_size is not None
            terms.revise_mse_noise(math.sqrt(mackay.noise_variance(found) * terms.dataset_size / found.observations))
        is_first, is_stable = not self.history, bears_any_strength(self._priors)
        last_loss = math.inf if is_first else self.history[-1].get("loss", math.inf)  # Older states have none.
        new = mackay.strengths(
            found, self._unit, last_loss=last_loss, is_first=is_first, has_noise=self._has_noise, is_stable=is_stable
        )
        for name, strength in zip(live, new, strict=True):
            self._set(name, strength)
        strengths = {name: prior.strength for name, prior in self._tuned.items()}
        self.history.append(
            {
                "epoch": self._epoch + 1,
                "loss": found.loss,
                "effective_parameters": found.gamma,
                "mse_noise": terms.mse_noise,
                "scale": {name: math.sqrt(self._unit / strength) for name, strength in strengths.items()},
                "strength": strengths,
            }
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the tuner's progress, as plain data. Save the priors' state beside it."""
        # torch.distributed.checkpoint would take a list of dicts apart, and a fresh tuner's has no keys to fill.
        history = tuple(copy.deepcopy(self.history))
        # It would also refuse an older checkpoint for lack of a key, so the baseline shares one with the names.
        names = tuple(self._tuned), tuple(self._survey.baseline or ())
        return {"kind": "EvidenceTuner", "format": FORMAT, "epoch": self._epoch, "names": names, "history": history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state, before or after the priors' own. They get the last update's strengths."""
        check_format(state, "EvidenceTuner", FORMAT, ("epoch", "history"))
        is_old = state["format"] == 1
        check_format(state, "EvidenceTuner", FORMAT, ("strength", "mse_noise") if is_old else ("names",))
        saved = state["strength" if is_old else "names"]
        names, baseline = saved if state["format"] >= 3 else (saved, ())
        if list(names) != list(self._tuned):
            raise ValueError(
                f"This state tunes the priors on {list(names)}, and this tuner those on {list(self._tuned)}. "
                "Nothing was loaded. Attach the priors as in the saved run."
            )
        history = copy.deepcopy(list(state["history"]))
        if reached := state if is_old else history and history[-1]:
            self._terms.revise_mse_noise(reached["mse_noise"])
            for name in names:
                self._set(name, reached["strength"][name])
        self._survey.baseline = Baseline(*baseline) if baseline else None
        self._epoch, self.history = state["epoch"], history


def _tunable_priors(terms: Terms) -> dict[str, Tuned]:
    """Return each under the name of its first parameter, with its place in the stack if that name is taken."""
    by_source: dict[tuple[int, int], Tuned] = {}
    for term in terms:
        for index in range(len(term.parts)):
            if _is_tunable(term, index):
                by_source.setdefault((term.source, index), Tuned([], index)).terms.append(term)
    named: dict[str, Tuned] = {}
    for prior in by_source.values():
        name = prior.terms[0].name
        named[f"{name}[{prior.index}]" if name in named else name] = prior
    return named


def _is_tunable(term: Term, index: int) -> bool:
    prior, strength = term.parts[index].prior, term.parts[index].strength
    if term.computed or not isinstance(prior, GaussianPrior):
        return False
    is_one_number = isinstance(prior.strength if prior.scale is None else prior.scale, float)
    return is_one_number and isinstance(strength, float) and strength > 0
