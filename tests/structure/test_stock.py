"""Unmodified models from torchvision, timm and transformers."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.structure.checks import assert_same_outputs, check_shrinks, flops, parameters
from tests.structure.stock import STOCK, bert, gpt2, llama, vit
from torchprior import Channels, GroupLaplacePrior, SparsityTuner, attach, shrink


@pytest.mark.parametrize("build", STOCK, ids=lambda build: build.__name__)
def test_it_shrinks_and_then_exports_and_trains(build):
    torch.manual_seed(0)
    model, inputs = build()
    _, small = check_shrinks(model, inputs(1), inputs(3))
    assert parameters(small) < 0.85 * parameters(model)
    x, settings = inputs(2), {"use_cache": False} if build in (gpt2, llama) else {}
    assert_same_outputs(small, torch.export.export(small, (x,), settings).module(), x, **settings)
    tree_leaves(small.train()(x))[0].square().mean().backward()
    assert all(param.grad.shape == param.shape for param in small.parameters())


@pytest.mark.parametrize("build", STOCK[1:], ids=lambda build: build.__name__)
def test_a_tuned_run_under_mixed_precision_ends_with_the_flops_asked_for(build):
    torch.manual_seed(0)
    model, inputs = build()
    channels, example = Channels(model, inputs(1)), inputs(1)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cpu")
    priors = attach(model, GroupLaplacePrior(strength=1e-4, groups=channels), on=channels)
    priors.bind(optimizer)
    tuner = SparsityTuner(priors, 0.3, steps=8, counting="flops")
    for _ in range(4):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            scaler.scale(tree_leaves(model.train()(inputs(4)))[0].float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            tuner.step()
    small = shrink(model.eval(), example)
    assert flops(small, example) / flops(model, example) == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("build", [bert, gpt2, llama])
def test_heads_go_under_eager_attention_too(build):
    torch.manual_seed(0)
    model, inputs = build(attn_implementation="eager")
    channels, _ = check_shrinks(model, inputs(2), inputs(3))
    assert sum("heads" in line and "read by" in line for line in repr(channels).splitlines()) == 2


@pytest.mark.parametrize("build", [gpt2, llama])
def test_a_shrunk_language_model_generates_the_same_text(build):
    torch.manual_seed(0)
    model, inputs = build(pad_token_id=0)
    _, small = check_shrinks(model, inputs(1), inputs(2))
    prompt = inputs(2)
    assert torch.equal(*(each.generate(prompt, max_new_tokens=5, do_sample=False) for each in (model, small)))


def test_the_number_of_heads_follows():
    torch.manual_seed(0)
    model, inputs = vit()
    for block in check_shrinks(model, inputs(1), inputs(2))[1].blocks:
        assert 0 < block.attn.num_heads == block.attn.proj.in_features // 8 < 3
