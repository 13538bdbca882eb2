"""What the tests of Channels and shrink share."""

import copy

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from torchprior import Channels, load_shrunk, shrink


@torch.no_grad()
def randomised(model):
    """Give every gain, bias and statistic a value that would show if it were lost or misplaced."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("running_mean"):
            tensor.normal_(0, 0.1)
        elif name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif isinstance(tensor, nn.Parameter) and name.endswith("bias"):
            tensor.normal_(0.1, 0.1)
        elif isinstance(tensor, nn.Parameter) and tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
        elif isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    return model.eval()


def random_kept(channels, share=0.5):
    """Keep about this share of the labels, with at least one of each family kept and one dropped."""
    kept = torch.rand(len(channels._families)) < share
    for family in channels._families.unique():
        members = (channels._families == family).nonzero().flatten()
        first, second = members[torch.randperm(len(members))[:2]]
        kept[first], kept[second] = True, False
    return kept


@torch.no_grad()
def zero_groups(model, channels, kept):
    for name, labels in channels.items():
        model.get_parameter(name).mul_(kept[labels] | (labels < 0))


def flops(model, *args, **kwargs):
    # With gradients on, nn.Transformer takes no fused path. Those, and oneDNN's LSTM, would go uncounted.
    plain = torch.backends.mkldnn.flags(False, allow_tf32=None)
    with sdpa_kernel(SDPBackend.MATH), plain, FlopCounterMode(display=False) as counter:
        model(*args, **kwargs)
    return counter.get_total_flops()


def parameters(model):
    return sum(param.numel() for param in model.parameters())


@torch.no_grad()
def assert_same_outputs(model, small, *args, **kwargs):
    pairs = zip(tree_leaves(model(*args, **kwargs)), tree_leaves(small(*args, **kwargs)), strict=True)
    pairs = [(old, new) for old, new in pairs if isinstance(old, torch.Tensor)]
    assert pairs
    for old, new in pairs:
        torch.testing.assert_close(new, old, rtol=0, atol=1e-5 * old.abs().max().item())


def sizes(model):
    return [{key: size for key, size in vars(each).items() if type(size) is int} for each in model.modules()]


def check_shrinks(model, example, other, share=0.5):
    """Zero some groups, and hold the shrunk model to every promise. ``other`` is an input that shrink has not seen."""
    model = randomised(model)
    fresh = copy.deepcopy(model)
    channels = Channels(model, example)
    kept = random_kept(channels, share)
    zero_groups(model, channels, kept)
    small = shrink(model, example)
    assert type(small) is type(model)
    assert_same_outputs(model, small, other)
    assert channels._cost(kept.double(), "parameters") == parameters(small)
    assert channels._cost(kept.double(), "flops") == flops(small, example)
    load_shrunk(fresh, small.state_dict())
    assert sizes(fresh) == sizes(small)
    assert_same_outputs(small, fresh, other)
    return channels, small
