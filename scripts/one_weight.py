"""Draws docs/one-weight.png: prior, likelihood and posterior for a single weight, under both priors."""

import torch
from matplotlib.figure import Figure

from torchprior import GaussianPrior, LaplacePrior

w = torch.linspace(-1.5, 2, 701, dtype=torch.float64)
log_likelihood = torch.distributions.Normal(0.5, 0.4).log_prob(w)  # The data alone say 0.5, give or take 0.4.
figure, modes = Figure((9, 3.2), dpi=110, layout="constrained"), []

for ax, prior in zip(figure.subplots(1, 2, sharey=True), [GaussianPrior(0.4), LaplacePrior(0.28)], strict=True):
    joint = (prior.log_prob(w) + log_likelihood).exp()
    posterior = joint / torch.trapezoid(joint, w)
    mode, mean = w[posterior.argmax()].item(), torch.trapezoid(w * posterior, w).item()
    modes.append(mode)
    ax.plot(w, prior.log_prob(w).exp(), "--", color="#E69F00", label="prior")
    ax.plot(w, log_likelihood.exp(), ":", color="black", label="likelihood")
    ax.plot(w, posterior, color="#0072B2", label="posterior")
    ax.plot(mode, posterior.max(), "o", color="#0072B2", label="mode")
    ax.set(xlabel="weight", ylim=(0, 2.1), title=f"{prior}: mode {abs(mode):.2f}, mean {mean:.2f}")
figure.axes[0].set_ylabel("density")
figure.axes[0].legend()

if __name__ == "__main__":
    figure.savefig("docs/one-weight.png")
