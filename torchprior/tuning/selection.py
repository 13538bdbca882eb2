"""``SelectionTuner``: keeps the weights or groups that noise alone could not account for."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchprior.attachment import Priors, is_bound
from torchprior.core.state import check_format
from torchprior.core.term import Term
from torchprior.core.terms import is_number
from torchprior.curvature.objective import Objective
from torchprior.priors.values import outlasting
from torchprior.tuning import annealing, doubts, escapes, lifecycle, output_layer, pulls, removal, stepwise
from torchprior.tuning.candidates import Candidates, Verdict
from torchprior.tuning.centring import Means
from torchprior.tuning.leftovers import Leftovers

FORMAT = 1  # of the saved state
UPDATES, VERDICT = 12, 0.8  # The last update comes after this share of the epochs, which leaves time to settle.
DRAWS, FINAL_DRAWS = 32, 256  # of the noise, for a strength and for a test. The second gives its size to within 5%.
CHECK_DRAWS = 64  # for the doubts at the end, which have a margin of 2
UNDECIDED = "SelectionTuner has not chosen yet, so the zeros are not its result. Go on training, or call finish()."
_KEYS = ("groups", "significance", "epoch", "noise", "strengths", "kept", "is_decided", "is_checked", "history")


class SelectionTuner:
    """Finds the inputs that matter, in one run and without a validation set, and leaves them unshrunk.

    Each weight or group under a sparse prior gets the strength that noise alone would seldom overcome, which fades as
    it proves itself. At 80% of the run those that have passed the test lose their strength, and the others are held
    at zero. A small linear model needs no such search: after the first epoch each is tested given the others.

    Args:
        priors: With a Laplace, elastic-net or group prior, bound before the first step. Its strength is not used.
        loss_fn: The training loss, as ``loss_fn(output, target)``: any that :class:`EvidenceTuner` takes.
        loader: The training batches.
        epochs: The length of the run. Call :meth:`step` after each epoch, on every rank.
        significance: The chance that any useless weight or group is kept.
        forward: ``forward(model, batch) -> (output, target)``, for batches other than ``(input, target)``.

    Attributes:
        history: A dict per update: ``epoch``, the number of ``nonzero`` groups, and the ``noise`` in the targets if
            the loss has one. ``decay`` has the L2 strengths on a network's later layers, which last until the next
            update. In its place the last has the ``doubts`` that were warned of, and ``kept``: for each such
            group its parameter's ``name``, its ``index`` or label, its ``score`` and its ``threshold``.

    Example:
        >>> from torchprior import WEIGHTS, LaplacePrior, attach
        >>> x = torch.randn(50, 200)
        >>> y = x[:, [3]] - 2 * x[:, [70]] + 0.5 * torch.randn(50, 1)
        >>> model = nn.Linear(200, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        >>> priors = attach(model, LaplacePrior(strength=1.0), on=WEIGHTS)
        >>> handle = priors.bind(optimizer)
        >>> tuner = SelectionTuner(priors, nn.MSELoss(), [(x, y)], epochs=100)
        >>> for epoch in range(100):
        ...     optimizer.zero_grad()
        ...     nn.functional.mse_loss(model(x), y).backward()
        ...     optimizer.step()
        ...     tuner.step()
        >>> [row["index"] for row in tuner.history[-1]["kept"]]
        [3, 70]
    """

    def __init__(
        self,
        priors: Priors,
        loss_fn: Callable[..., Tensor],
        loader: Iterable,
        *,
        epochs: int,
        significance: float = 0.05,
        forward: Callable[[nn.Module, Any], tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        if not (is_number(significance, 0) and 0 < significance < 1):
            raise ValueError(f"significance is a chance between 0 and 1, such as 0.05, got {significance!r}.")
        terms = lifecycle.whole_terms(priors, "SelectionTuner")
        self._priors, self._terms, self._schedule = priors, terms, lifecycle.schedule(epochs, UPDATES, 0, VERDICT)
        self._epochs, self._significance = int(epochs), float(significance)
        self._candidates = Candidates(terms, self._significance)
        self._objective = Objective(terms.model, loss_fn, loader, forward, terms.dataset_size)
        self._epoch, self._noise, self._is_checked = 0, annealing.Noise(), False
        self._movement = doubts.Movement()
        self._kept: Tensor | None = None  # once there is a verdict
        self._steps_since = self._steps_before = 0  # of the optimizer: since the last call of step(), and up to it
        self.history: list[dict[str, Any]] = []
        self._correct_first_weights()
        terms.hand_to(self)
        self._apply()  # A strong prior could kill a network before the first update.

    def _correct_first_weights(self) -> None:
        objective, candidates = self._objective, self._candidates
        with objective.inspecting(0):
            found = pulls.measure(objective, candidates, DRAWS, with_excess=False)
            if (factors := annealing.hushing(candidates, found)) is not None:
                self._scale(factors, {})
            output_layer.correct(objective, candidates)

    @torch.no_grad()
    def _scale(self, factors: Tensor, means: Means) -> None:
        """Move each group toward ``loc``, to this share of its distance."""
        for param, move in removal.moves(self._candidates, 1 - self._objective.mean(factors), means).items():
            param.add_(move)

    def step(self) -> None:
        """Count an epoch, and update the priors if it is time. After the last, warn of any doubt about the result."""
        if not is_bound(self._priors):
            raise RuntimeError("A penalty in the loss gives no zeros. Call priors.bind(optimizer) before training.")
        self._refuse_if_replaced()
        epoch, last = self._epoch + 1, max(self._schedule)
        if self._kept is None and (epoch in self._schedule or epoch > last):
            self._update(epoch, is_last=epoch >= last)
        elif self._applied != (self._terms.revision, self._terms.multiplier):
            self._apply(self._strengths)
        self._epoch, self._steps_before, self._steps_since = epoch, self._steps_since, 0
        if epoch >= self._epochs and not self._is_checked:
            self._check()
        if epoch == 2 * self._epochs + 1:
            _warn(f"step() has been called over twice epochs={self._epochs} times. Call it after each epoch only")

    def finish(self) -> None:
        """Choose now and hold the zeros, as after early stopping, and warn of any doubt about the result."""
        self._refuse_if_replaced()
        if self._kept is None:
            self._update(self._epoch, is_last=True)
        self._apply(self._strengths)  # The weights may have come from an earlier checkpoint.
        self._check()

    def _refuse_if_replaced(self) -> None:
        if self._terms.observer is not self:
            raise RuntimeError("A newer tuner has taken over these priors. Call step() on that one.")

    def _update(self, epoch: int, is_last: bool) -> None:
        objective, candidates = self._objective, self._candidates
        self._terms.check_model()
        objective.refuse_unlike_ranks([term.param for term in candidates.terms], "SelectionTuner")
        with objective.inspecting(epoch):
            if not self.history and (solved := stepwise.solve(objective, candidates)):
                if all(term.parts == (term.sparse,) and not _has_curvature(term) for term in self._terms):
                    solved.move_there()  # Under a smooth prior as well, the best weights lie elsewhere.
                self._noise = annealing.Noise(solved.dispersion)
                self._decide(epoch, solved.verdict, [doubts.FITS_NOISE] if solved.fits_noise else [])
            else:
                self._anneal(epoch, is_last)

    def _anneal(self, epoch: int, is_last: bool) -> None:
        objective, candidates, progress = self._objective, self._candidates, min(epoch / max(self._schedule), 1)
        found, left, ways = self._measure(FINAL_DRAWS if is_last else DRAWS, with_excess=is_last)
        if not found.is_finite():
            _warn("the model's outputs are not finite, so the priors are left alone")
            return
        if objective.likelihood.has_noise:
            self._noise = self._noise.after(found, objective.observations, progress)
        dispersion = self._dispersion(found)
        if is_last:
            degrees = annealing.degrees_of_freedom(objective, candidates, found, ways, dispersion)
            verdict, lacks_bias = annealing.judge(objective, candidates, found, left, degrees, dispersion)
            is_crowded = annealing.is_crowded(degrees[verdict.kept], objective.observations)
            self._scale(verdict.kept.to(candidates.dtype), found.means)
            seen = doubts.at_verdict(found, verdict.kept, is_crowded, dispersion, self._movement)
            self._decide(epoch, verdict, [doubts.LACKS_BIAS, *seen] if lacks_bias else seen)
        else:
            strengths, penalty, withering = annealing.pressure(candidates, found, ways, left, dispersion, progress)
            if ways.powers:
                elapsed = (epoch - (self.history[-1]["epoch"] if self.history else 0)) / max(self._schedule)
                before = candidates.norms()
                self._scale(withering.mul(-elapsed).exp(), found.means)
                self._movement = self._movement.after(before, candidates.norms(), progress)
            decays = ways.decays(objective, penalty / objective.size)
            named = {name: decays[param] for name, param in self._named().items() if param in decays}
            self._record(epoch, int((found.effect > 0).sum()), decay=named)
            self._apply(objective.mean(strengths) / objective.size)

    def _measure(self, draws: int, *, with_excess: bool) -> tuple[pulls.Pulls, Leftovers, escapes.Escapes]:
        left = Leftovers(self._objective, self._candidates)
        found = pulls.measure(self._objective, self._candidates, draws, with_excess=with_excess, leftovers=left)
        ways = escapes.find(self._objective, self._candidates)
        if not ways.is_network:
            left.forget()
        return found, left, ways

    def _dispersion(self, found: pulls.Pulls) -> float:
        # A classifier that has learned its labels by heart shows less than 1, though their noise is there.
        return self._noise.last if self._objective.likelihood.has_noise else max(found.dispersion, 1)

    def _decide(self, epoch: int, verdict: Verdict, found: list[str]) -> None:
        self._kept, kept = verdict.kept, self._candidates.described(verdict)
        self._record(epoch, int(self._kept.sum()), kept=kept, doubts=tuple(found))
        self._apply()

    def _record(self, epoch: int, nonzero: int, **more: Any) -> None:
        noise = math.sqrt(self._noise.last / 2) if self._objective.likelihood.is_quadratic else None
        self.history.append({"epoch": epoch, "nonzero": nonzero, "noise": noise, **more})

    @outlasting()
    def _apply(self, strengths: Tensor | None = None) -> None:
        """Set these strengths, or none, whatever the multiplier, and hold the groups that were rejected."""
        terms, candidates = self._terms, self._candidates
        self._strengths = torch.zeros_like(candidates.sizes, dtype=candidates.dtype) if strengths is None else strengths
        stated = candidates.spread(self._strengths / (terms.multiplier or 1))
        held = [None] * len(stated) if self._kept is None else candidates.spread(~self._kept)
        for term, strength, mask in zip(candidates.terms, stated, held, strict=True):
            terms.set_strength(term, term.centred, strength)
            terms.hold(term, mask)
        decays = self.history[-1].get("decay", {}) if self.history else {}
        terms.decays = {param: decays[name] for name, param in self._named().items() if name in decays}
        terms.remark = UNDECIDED if self._kept is None else "\n".join(map(_worded, self.history[-1]["doubts"]))
        self._applied = terms.revision, terms.multiplier

    def _named(self) -> dict[str, Tensor]:
        return {entry.names[0]: param for param, entry in self._terms.catalogue().entries.items()}

    def _check(self) -> None:
        if self._kept is None:
            return  # The update has warned of the cause.
        objective, candidates, row = self._objective, self._candidates, self.history[-1]
        self._is_checked = self._epoch >= self._epochs
        with objective.inspecting(self._epoch):
            found, left, _ = self._measure(CHECK_DRAWS, with_excess=True)
            of_priors = [objective.size * self._terms.multiplier * _gradient(term) for term in candidates.terms]
        late = doubts.at_end(candidates, found, left, self._kept, self._noise.last or 1.0, of_priors)
        row["doubts"] = (*(doubt for doubt in row["doubts"] if doubt in doubts.AT_VERDICT), *late)
        self._apply()
        for doubt in row["doubts"]:
            _warn(doubt)

    def _before_step(self, chosen: Iterable[Term], grad_scale: Tensor | None, skip: Tensor | None) -> None:
        pass

    def _after_step(self) -> None:
        self._steps_since += 1
        epoch = max(self._objective.batch_count, self._steps_before)
        if self._kept is None and self._steps_since == epoch * max(self._epochs // 2, 1) + 1:
            _warn(
                f"step() has not been called for {self._steps_since} optimizer steps, and nothing is selected without "
                "it. Call it after each epoch, and give it the loader that you train on"
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the tuner's progress, as plain data. Save the priors' state beside it."""
        return {
            "kind": "SelectionTuner",
            "format": FORMAT,
            # torch.distributed.checkpoint stores a tuple whole. Of a list or dict it loads only the entries it has.
            "groups": self._groups(),
            "significance": self._significance,
            "epoch": self._epoch,
            "noise": (*self._noise, *self._movement),  # A key of its own would keep older checkpoints from loading.
            "strengths": self._strengths.to("cpu", torch.float64, copy=True),
            "kept": (self._candidates.exempt if self._kept is None else self._kept).to("cpu", copy=True),
            "is_decided": self._kept is not None,
            "is_checked": self._is_checked,
            "history": tuple(copy.deepcopy(self.history)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved state, before or after the priors' own. The run goes on to this tuner's ``epochs``."""
        check_format(state, "SelectionTuner", FORMAT, _KEYS)
        if tuple(state["groups"]) != self._groups() or state["kept"].shape != self._candidates.sizes.shape:
            raise ValueError("This state is from other sparse priors. Nothing was loaded. Attach as in the saved run.")
        if state["is_decided"] and state["significance"] != self._significance:
            raise ValueError(
                f"This state has already chosen, at a significance of {state['significance']}, and this tuner has "
                f"{self._significance}. Nothing was loaded. Build the tuner as in the saved run, or start a new one."
            )
        self._epoch, self._noise = state["epoch"], annealing.Noise(*state["noise"][:2])
        self._movement = doubts.Movement(*state["noise"][2:])
        self._kept = state["kept"].clone() if state["is_decided"] else None
        self._is_checked = state["is_checked"] and self._epoch >= self._epochs
        self.history = copy.deepcopy(list(state["history"]))
        self._apply(state["strengths"].to(self._candidates.dtype, copy=True))

    def _groups(self) -> tuple:
        return tuple((term.name, tuple(term.group_shape())) for term in self._candidates.terms)


def _has_curvature(term: Term) -> bool:
    return bool(torch.as_tensor(term.parts[term.centred].curvature(), device=term.param.device).any())


def _gradient(term: Term) -> Tensor:
    """Return that of the term's penalty."""
    weights = term.weights().detach().requires_grad_()
    return torch.autograd.grad([part.value(weights) for part in term.placed()], weights)[0]


def _worded(doubt: str) -> str:
    return f"SelectionTuner: {doubt}."


def _warn(doubt: str) -> None:
    warnings.warn(_worded(doubt), stacklevel=4)
