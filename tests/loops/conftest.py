import pytest

from torchprior import GaussianPrior, GroupLaplacePrior, LaplacePrior

PRIORS = {
    "gaussian": GaussianPrior(strength=0.05),
    "laplace": LaplacePrior(strength=0.05),
    "group": GroupLaplacePrior(strength=0.2),
}


@pytest.fixture(params=PRIORS)
def prior(request):
    return PRIORS[request.param]


@pytest.fixture(params=["penalty", "bind"])
def way(request):
    return request.param


@pytest.fixture(params=["numba", "eager"])
def back_end(request, monkeypatch):
    monkeypatch.setenv("TORCHPRIOR_BACKEND", "eager" if request.param == "eager" else "")
