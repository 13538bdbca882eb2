"""Each compiled back end against the eager one. Without a GPU, Triton's interpreter runs its kernels."""

import pytest
import torch
from torch import nn

import torchprior
from tests.problems import Idle, flat
from torchprior import ElasticNetPrior, GaussianPrior, GroupLaplacePrior, LaplacePrior
from torchprior.attachment import terms_of
from torchprior.kernels import many, pieces

CUDA = torch.cuda.is_available()
BACK_ENDS = {
    "numba": ("", "cpu", "NumbaBatch"),
    "triton": ("triton", "cuda" if CUDA else "cpu", "TritonBatch"),
    "accelerator-ops": ("eager", "cpu", "EagerBatch"),  # the torch ops that a GPU gets, run on a CPU
    "cuda-ops": ("eager", "cuda", "EagerBatch"),
}


def odd_model(dtype, device, rows=131):
    torch.manual_seed(1)
    tensors = [
        torch.randn(1, 1),
        torch.randn(7, 3),
        torch.randn(5, 13).T,
        torch.randn(6, 5, 3, 3).to(memory_format=torch.channels_last),
        torch.randn(4, 3, 1, 1),
        torch.randn(3, 4, 5).permute(2, 0, 1),
        torch.randn(2, 2053 if rows > 100 else 530),
        torch.randn(rows, 257),
        torch.randn(0, 3),
        torch.randn(3, 272),
        torch.randn(3, 3, 48),
        torch.randn(35, 4, 3).permute(1, 0, 2),
    ]
    tensors = [t.to(device, dtype) for t in tensors]
    for tensor in tensors:
        tensor.masked_fill_(torch.rand(tensor.shape).to(device) < 0.3, 0)
        tensor[1:2] = 0
        tensor[:, 1:2] = 0
    tensors.append(torch.randn(9, 12).to(device, dtype)[1:, ::2])
    tensors.append(torch.randn(37).to(device, dtype)[1:].view(4, 9))
    return nn.ParameterList(tensors)


def each(model, make):
    return {name: make(param) for name, param in model.named_parameters()}


POISON = [(1, (3, 0), torch.nan), (3, (2, 2, 0, 0), torch.inf), (7, (5, 7), -torch.inf)]
BAD_GRADIENTS = 6, (0, slice(3)), [torch.nan, torch.inf, -torch.inf]


def strengths(model):
    found = each(model, lambda p: torch.rand(p.shape).mul(4).floor() / 4)
    for index, place, _ in (
        *POISON,
        BAD_GRADIENTS,
    ):  # What a strength of 0 makes of a weight that is not finite is left open.
        if index < len(model):
            found[str(index)][place] = 0.5
    return found


def locs(model):
    return each(model, lambda p: p.detach().cpu() * (torch.rand(p.shape) < 0.5))


def elastic(model):
    loc = locs(model)
    return ElasticNetPrior(LaplacePrior(strength=0.4, loc=loc), GaussianPrior(strength=strengths(model), loc=loc))


def labels(param):
    dim = int(param.shape[1] < 5)
    return (torch.arange(param.shape[dim]) % 7 - 1).view([-1 if axis == dim else 1 for axis in range(param.ndim)])


PRIORS = {
    "gaussian": lambda m: GaussianPrior(strength=0.3),
    "gaussian-by-name": lambda m: GaussianPrior(strength=each(m, lambda p: p.numel() % 3 / 2), loc=0.1),
    "laplace": lambda m: LaplacePrior(strength=0.5),
    "laplace-tensors": lambda m: LaplacePrior(strength=strengths(m), loc=locs(m)),
    "elastic": elastic,
    "rows": lambda m: GroupLaplacePrior(strength=2.0),
    "columns": lambda m: GroupLaplacePrior(strength=2.0, dim=1),
    "last-tensors": lambda m: GroupLaplacePrior(strength=each(m, lambda p: torch.arange(p.shape[-1]) % 3), dim=-1),
    "labelled": lambda m: GroupLaplacePrior(strength=2.0, groups=each(m, labels)),
}
GROUPS = ("rows", "columns", "last-tensors", "labelled")


def trace(monkeypatch, choice, device, dtype, make_prior, poison, starts, rows):
    """Return everything that the penalty and five bound steps compute, and the back ends that did so.

    The first run records in ``starts`` the weights before each step, and the second takes them over: the
    direction of a group that is nearly zero would magnify the last step's rounding.
    """
    monkeypatch.setenv("TORCHPRIOR_BACKEND", choice)
    model = odd_model(dtype, device, rows)
    priors = torchprior.attach(model, make_prior(model))
    priors.multiplier = 0.75
    for index, place, value in POISON if poison else ():
        model[index].data[place] = value
    penalty = priors.penalty()
    (3 * penalty).backward()
    seen = [penalty.detach(), *(p.grad for p in model)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, maximize=True)
    priors.bind(optimizer)
    for term in list(terms_of(priors))[1::2]:
        if term.sparse:
            terms_of(priors).hold(term, (torch.rand(term.group_shape()) < 0.3).to(device))
    for step in range(5):
        for index, param in enumerate(model):
            param.detach().copy_(starts.setdefault((step, index), param.detach().clone()))
            grad = torch.randn(param.shape).to(device, dtype)
            param.grad = None if (step, index) in [(1, 2), (2, 7)] else grad
        if poison and step == 2:
            index, place, values = BAD_GRADIENTS
            model[index].grad[place] = torch.tensor(values)
        optimizer.step()
        seen += [tensor.detach().clone() for p in model for tensor in (p, p.grad) if tensor is not None]
    for saved in priors.state_dict()["parameters"].values():
        seen += [saved[name] for name in ("pull", "age", "peak") if name in saved]
    batches = [job.batch for job in priors._penalty._plan.jobs]
    batches += [inner for batch in batches for inner, _ in getattr(batch, "_batches", ())]
    return [tensor.cpu() for tensor in seen], {type(batch).__name__ for batch in batches}


def use_an_accelerators_ops(monkeypatch):
    def norms(tensors, power, dtype):  # A GPU sums in a tree, and does not lose digits as a CPU's norms do.
        return [tensor.double().norm(power).to(dtype) for tensor in tensors]

    monkeypatch.setattr(many, "on_cpu", lambda _: False)
    monkeypatch.setattr(torch, "_foreach_norm", norms)


def available(back_end):
    """Return the back end's entry, or skip the test."""
    if BACK_ENDS[back_end][1] == "cuda" and not CUDA:
        pytest.skip("needs a GPU")
    if back_end == "triton":
        pytest.importorskip("triton")
    return BACK_ENDS[back_end]


def compare(monkeypatch, back_end, prior, dtype, poison):
    """Return pairs of what a back end and the eager one compute."""
    choice, device, batch_class = available(back_end)
    is_interpreted = back_end == "triton" and not CUDA
    if is_interpreted and prior in GROUPS and (dtype, poison) != (torch.float32, True):
        pytest.skip("needs a GPU: Triton's interpreter is slow")
    case = dtype, PRIORS[prior], poison, {}, 6 if is_interpreted else 131
    expected, _ = trace(monkeypatch, "eager", "cpu", *case)
    if back_end == "accelerator-ops":
        use_an_accelerators_ops(monkeypatch)
    actual, used = trace(monkeypatch, choice, device, *case)
    assert ("EagerGroups" if batch_class == "EagerBatch" and prior in GROUPS else batch_class) in used
    return zip(actual, expected, strict=True)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "poison"), [(torch.float32, False), (torch.float32, True), (torch.float64, True)])
@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_back_end_matches_eager(monkeypatch, two_threads, back_end, prior, dtype, poison):
    monkeypatch.setitem(pieces.ROUND, "cpu", 5000)
    for got, wanted in compare(monkeypatch, back_end, prior, dtype, poison):
        torch.testing.assert_close(got, wanted, equal_nan=True)
        assert torch.equal(got == 0, wanted == 0)


@pytest.mark.parametrize("prior", ["gaussian", "elastic", "rows", "columns"])
@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_matches_eager(monkeypatch, back_end, prior, dtype):
    pairs = compare(monkeypatch, back_end, prior, dtype, False)
    got, wanted = (torch.cat([tensor.flatten() for tensor in tensors]) for tensors in zip(*pairs, strict=True))
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=0.02)
    # A gradient that is rounded the other way can cancel a weight by chance, or fail to.
    assert prior == "gaussian" or ((got == 0) != (wanted == 0)).sum() <= 0.002 * (wanted == 0).sum()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("back_end", ["numba", "accelerator-ops", "triton"])
@pytest.mark.parametrize("prior", ["laplace", "laplace-tensors", "rows"])
def test_a_skipped_step_changes_no_weight_and_no_state(monkeypatch, back_end, prior):
    choice, device, _ = available(back_end)
    monkeypatch.setenv("TORCHPRIOR_BACKEND", choice)
    monkeypatch.setattr(many, "on_cpu", lambda _: False)
    model = odd_model(torch.float32, device)[:6]
    optimizer, priors = Idle(model.parameters(), {}), torchprior.attach(model, PRIORS[prior](model))
    priors.bind(optimizer)

    def step(overflow):
        optimizer.grad_scale, optimizer.found_inf = torch.tensor([1024.0, overflow], device=device)
        for param in model:
            param.grad = torch.randn_like(param) / (torch.rand_like(param) > 0.1 * overflow)
        optimizer.step()
        saved = priors.state_dict()["parameters"].values()
        return [flat(model), *(own[name] for own in saved for name in ("pull", "age", "peak") if name in own)]

    _, *state = step(0)
    for param in model:
        param.data -= 0.3  # Some now lie beyond loc, and some that were held lie off it.
    before = [flat(model), *state]
    assert state[0].any() and all(map(torch.equal, step(2), before))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_weight_off_zero_gets_the_whole_strength_however_near(monkeypatch, back_end, dtype):
    choice, device, _ = available(back_end)
    monkeypatch.setenv("TORCHPRIOR_BACKEND", choice)
    model = nn.ParameterList([torch.tensor([1e-30, -1e-30, 1e30, torch.inf, 0, torch.nan], dtype=dtype, device=device)])
    optimizer = Idle(model.parameters(), {})
    torchprior.attach(model, LaplacePrior(strength=8.0)).bind(optimizer)
    model[0].grad = torch.full_like(model[0], 2)
    optimizer.step()
    expected = torch.tensor([10, -6, 10, 10, 0, torch.nan])  # At zero, the prior cancels a weaker pull.
    torch.testing.assert_close(model[0].grad.float().cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert model[0][:4].all() and model[0][5].isnan()


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_loss_scale_beyond_float16_gives_the_gradients_that_fit(monkeypatch, back_end):
    choice, device, _ = available(back_end)
    monkeypatch.setenv("TORCHPRIOR_BACKEND", choice)
    model = nn.ParameterList([torch.tensor([2**-10, -(2**-8), 0], dtype=torch.float16, device=device)])
    priors = torchprior.attach(model, ElasticNetPrior(LaplacePrior(strength=2**-12), GaussianPrior(strength=1.0)))
    (2**17 * priors.penalty()).backward()
    assert model[0].grad.tolist() == [32 + 128, -32 - 512, 0]
