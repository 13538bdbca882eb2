from functools import partial

import pytest
import torch
from torch import optim
from torch.nn.functional import mse_loss

from tests.loops.plain import ADAM, SGD, STEPS, plain, set_up
from tests.problems import assert_same_weights, batches, flat, mlp, train, weights
from torchprior import GaussianPrior, LaplacePrior, attach
from torchprior.optim.hooks import open_steps


@pytest.mark.parametrize("parts", [1, 2, 7])
@pytest.mark.parametrize("kind", [GaussianPrior, LaplacePrior])
def test_accumulation_counts_the_prior_once(way, kind, parts):
    model, optimizer, priors = set_up(kind(strength=0.5), way, partial(optim.SGD, lr=0.1), weights(1))
    for _ in range(parts):
        ((2 * model.weight.sum() + priors.penalty()) / parts).backward()
    optimizer.step()
    assert model.weight.item() == pytest.approx(1 - 0.1 * 2.5)


def test_clipping_and_a_scheduler_treat_a_bound_prior_as_weight_decay():
    results = []
    for way, decay in (("bind", 0), ("none", 0.05)):
        model, optimizer, _ = set_up(GaussianPrior(strength=0.05), way, partial(ADAM, weight_decay=decay))
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, STEPS)
        for x, y in batches(STEPS):
            optimizer.zero_grad(set_to_none=False)
            mse_loss(model(x), y).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
        results.append(flat(model))
    assert_same_weights(*results)


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("returns", [False, True])
def test_closures(prior, way, by_keyword, returns):
    model, optimizer, priors = set_up(prior, way)
    losses = []

    def closure(x, y):
        optimizer.zero_grad()
        losses.append(mse_loss(model(x), y) + priors.penalty())
        losses[-1].backward()
        return losses[-1] if returns else None

    for batch in batches(STEPS):
        run = partial(closure, *batch)
        assert (optimizer.step(closure=run) if by_keyword else optimizer.step(run)) is (losses[-1] if returns else None)
    assert_same_weights(flat(model), plain(prior, way))


def test_an_ignored_closure_is_an_error():
    class Deaf(optim.Optimizer):
        def step(self, closure=None):
            pass

    _, optimizer, _ = set_up(GaussianPrior(strength=1), "bind", partial(Deaf, defaults={}))
    with pytest.raises(RuntimeError, match="never called its closure"):
        optimizer.step(lambda: None)


@pytest.mark.parametrize("use", ["none", "in the loss", "after backward", "logged"])
def test_a_line_search_sees_the_penalty_once(use):
    def run(way, use):
        make = partial(optim.LBFGS, line_search_fn="strong_wolfe", max_iter=10)
        model, optimizer, priors = set_up(GaussianPrior(strength=0.3), way, make)
        [(x, y)] = batches(1)

        def closure():
            optimizer.zero_grad()
            penalty = 0 if use == "none" else priors.penalty()
            loss = mse_loss(model(x), y) + (penalty if use == "in the loss" else 0)
            loss.backward()
            return loss + penalty if use == "after backward" else loss

        return torch.cat([optimizer.step(closure).detach()[None], flat(model)])

    assert_same_weights(run("bind", use), run("penalty", "in the loss"))


def test_maximize_in_one_group(back_end, prior):
    model = mlp()
    optimizer = ADAM([{"params": model[0].parameters(), "maximize": True}, {"params": model[2].parameters()}])
    attach(model, prior).bind(optimizer)
    for param in model[0].parameters():
        param.register_hook(torch.neg)
    assert_same_weights(train(model, optimizer, batches(STEPS)), plain(prior, "bind"))


def test_several_optimizers(prior):
    model = mlp()
    optimizers = ADAM(model[0].parameters()), ADAM(model[2].parameters())
    attach(model, prior).bind(*optimizers)
    for x, y in batches(STEPS):
        model.zero_grad()
        mse_loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(flat(model), plain(prior, "bind"))


def test_add_param_group(prior):
    model = mlp()
    model[2].requires_grad_(False)
    optimizer = ADAM(model[0].parameters())
    attach(model, prior).bind(optimizer)
    optimizer.step()
    model[2].requires_grad_(True)
    optimizer.add_param_group({"params": model[2].parameters()})
    assert_same_weights(train(model, optimizer, batches(STEPS)), plain(prior, "bind"))


class Moody(optim.Adam):
    """Calls ``super().step()``, so torch fires the hooks twice. It can be told to fail before or inside that."""

    trouble = None

    def step(self, closure=None):
        if self.trouble == "outside":
            raise OSError
        return super().step(closure)

    def _init_group(self, *args):
        if self.trouble == "inside":
            raise OSError
        return super()._init_group(*args)


@pytest.mark.parametrize("trouble", [None, "outside", "inside"])
@pytest.mark.parametrize("again", ["same gradients", "new gradients", "closure"])
def test_a_subclass_and_a_step_that_raises(prior, trouble, again):
    expected = plain(prior, "bind")  # This also makes torch wrap Adam.step.
    model, optimizer, _ = set_up(prior, "bind", partial(Moody, lr=0.05))

    def closure(x, y):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()

    for index, batch in enumerate(batches(STEPS)):
        closure(*batch)
        if trouble and index == 1:  # The average of the pull is still one step long.
            optimizer.trouble = trouble
            with pytest.raises(OSError):
                optimizer.step()
            optimizer.trouble = None
            if again == "new gradients":
                closure(*batch)
        optimizer.step(partial(closure, *batch) if again == "closure" else None)
    assert_same_weights(flat(model), expected)


def test_torchs_step_wrapper_can_be_found_on_the_stack():
    """If this fails, torch has changed ``Optimizer.profile_hook_step``, and ``hooks.open_steps`` must follow it.

    Until it does, a subclass that calls ``super().step()`` gets its prior twice.
    """
    model, counts = mlp(), []
    other, optimizer = ADAM(model.parameters()), Moody(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: counts.append((open_steps(optimizer), open_steps(other))))
    optimizer.step()
    assert counts == [(1, 0), (2, 0)] and open_steps(optimizer) == 0


def test_foreach_nesterov_overwrites_gradients(prior):
    results = [plain(prior, "bind", partial(SGD, nesterov=True, foreach=foreach)) for foreach in (False, True)]
    assert_same_weights(*results)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


def test_compiled_loss_has_no_graph_break(fresh_compiler, prior, way):
    results = []
    for compile in (lambda f: f, partial(torch.compile, fullgraph=True, backend="aot_eager")):
        model, optimizer, priors = set_up(prior, way)
        loss = compile(lambda x, y, model=model, priors=priors: mse_loss(model(x), y) + priors.penalty())
        for index, (x, y) in enumerate(batches(STEPS)):
            priors.multiplier = index / STEPS
            optimizer.zero_grad()
            loss(x, y).backward()
            optimizer.step()
        results.append(flat(model))
    assert_same_weights(*results)


def test_compiled_penalty_follows_tensors_distributions_and_freezing(fresh_compiler):
    model = mlp()
    priors = attach(model, LaplacePrior(torch.rand(6) + 1, loc=mlp(seed=1).state_dict()), on="0.weight", dataset_size=9)
    priors.add(torch.distributions.StudentT(3.0), on="2.*")
    compiled = torch.compile(priors.penalty, fullgraph=True, backend="aot_eager")
    for trainable in (False, True, False):
        model[2].weight.requires_grad_(trainable)
        torch.testing.assert_close(compiled(), priors.penalty())
    model.load_state_dict(mlp().state_dict(), assign=True)
    with pytest.raises(Exception, match="has been replaced"):
        torch.compile(priors.penalty, backend="eager")()


@pytest.mark.parametrize("make", [ADAM, partial(Moody, lr=0.05)])
def test_compiled_model_and_step(fresh_compiler, prior, make):
    expected = plain(prior, "bind")
    model, optimizer, _ = set_up(prior, "bind", make, torch.compile(mlp(), backend="aot_eager"))
    step = torch.compile(optimizer.step, backend="aot_eager")
    for x, y in batches(STEPS):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        step()
    # A compiled Adam works out its bias corrections in float32.
    assert_same_weights(flat(model), expected, 1e-4)


def test_inductor_compiles_a_whole_training_step(fresh_compiler, way):
    prior = LaplacePrior(strength=0.05)
    model, optimizer, priors = set_up(prior, way, SGD)

    @torch.compile
    def step(x, y):
        optimizer.zero_grad()
        (mse_loss(model(x), y) + priors.penalty()).backward()
        optimizer.step()

    for batch in batches(STEPS):
        step(*batch)
    assert_same_weights(flat(model), plain(prior, way, SGD))
