import pytest
import torch
from torch import nn

from tests.problems import mlp
from torchprior import WEIGHTS, GaussianPrior, LaplacePrior, attach

UNIT = GaussianPrior(strength=1)
EVERYTHING = ["0.weight", "0.bias", "2.weight", "2.bias"]


def chosen(model, **selectors):
    return list(attach(model, LaplacePrior(strength=1), **selectors).masks())


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        (lambda m: "*.bias", ["0.bias", "2.bias"]),
        (lambda m: "2.weight", ["2.weight"]),
        (lambda m: m[2], ["2.weight", "2.bias"]),
        (lambda m: m[0].bias, ["0.bias"]),
        (lambda m: m[0].parameters(), ["0.weight", "0.bias"]),
        (lambda m: WEIGHTS, ["0.weight", "2.weight"]),
        (lambda m: lambda name, param: len(param) == 3, ["2.weight", "2.bias"]),
        (lambda m: [m[0], WEIGHTS], ["0.weight", "0.bias", "2.weight"]),
    ],
)
def test_selectors_in_on_and_exclude(selector, names):
    model = mlp()
    assert chosen(model, on=selector(model)) == names
    assert chosen(model, exclude=selector(model)) == [name for name in EVERYTHING if name not in names]


def test_module_types_and_the_default():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.LayerNorm(2, bias=False)))
    assert chosen(model, on=nn.LayerNorm) == ["1.0.weight"]
    assert chosen(mlp()) == chosen(mlp(), exclude=[]) == EVERYTHING


@pytest.mark.parametrize(
    ("selectors", "error", "message"),
    [
        ({"on": "*.wieght"}, ValueError, r"'\*.wieght' matches no parameter of Sequential. Did you mean '\*.weight'\?"),
        ({"on": "0"}, ValueError, r"Did you mean '0.\*'"),
        ({"on": ["*.bias", nn.Conv2d]}, ValueError, "Conv2d matches no parameter"),
        ({"exclude": nn.Linear(1, 1)}, ValueError, "The given Linear matches no parameter"),
        ({"on": torch.zeros(2)}, ValueError, r"tensor of shape \(2,\) matches no"),
        ({"on": []}, ValueError, "empty"),
        ({"on": WEIGHTS, "exclude": "*"}, ValueError, "removes every parameter"),
        ({"on": 3}, TypeError, "A selector is"),
    ],
)
def test_bad_selectors(selectors, error, message):
    with pytest.raises(error, match=message):
        attach(mlp(), UNIT, **selectors)


def test_bad_models():
    with pytest.raises(TypeError, match="nn.Module, got generator"):
        attach(mlp().parameters(), UNIT)
    with pytest.raises(ValueError, match="no parameters"):
        attach(nn.ReLU(), UNIT)


def tied():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(2, 3, bias=False))
    model[1].weight = nn.init.ones_(model[0].weight)
    return model


def test_a_tied_parameter_counts_once_and_answers_to_each_name():
    assert attach(tied(), UNIT).penalty() == 3
    assert attach(tied(), GaussianPrior(strength={"1.weight": 1}), on="1.*").penalty() == 3
    with pytest.raises(ValueError, match="already has the prior"):
        attach(tied(), UNIT, on="0.*").add(UNIT, on="1.*")
    with pytest.raises(ValueError, match="one tied parameter"):
        attach(tied(), GaussianPrior(strength={"0.weight": 1, "1.weight": 2}))


class Rescale(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(shape))


class RMSNorm(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))


@pytest.mark.parametrize("norm", [RMSNorm(2), RMSNorm(1, 2), Rescale(2), Rescale(2, 1, 1), nn.LayerNorm((2, 2))])
def test_weights_leaves_out_normalisation(norm):
    model = nn.Sequential(nn.Linear(2, 2), norm)
    nn.init.ones_(model[0].weight)
    assert attach(model, UNIT, on=WEIGHTS).penalty() == 2


def test_weights_of_other_layers():
    layers = (nn.MultiheadAttention(2, 1, add_bias_kv=True), nn.Embedding(3, 2), nn.Conv2d(1, 1, 1), nn.RNN(1, 1))
    assert chosen(nn.ModuleList(layers), on=WEIGHTS) == [
        *("0.in_proj_weight", "0.out_proj.weight", "1.weight", "2.weight", "3.weight_ih_l0", "3.weight_hh_l0")
    ]


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel])
def test_names_have_no_wrapper_prefixes(wrap):
    model = wrap(mlp())
    assert chosen(model) == EVERYTHING
    assert attach(model, GaussianPrior(strength=1, loc=model.state_dict())).penalty() == 0
    assert chosen(nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)})) == ["module.weight"]


def vit():
    import timm

    return timm.models.VisionTransformer(img_size=8, patch_size=4, embed_dim=8, depth=1, num_heads=2, num_classes=3)


@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel, lambda m: nn.ModuleDict({"encoder": m})])
def test_weights_are_those_that_timm_decays(wrap):
    from timm.optim import param_groups_weight_decay

    inner = vit()
    _, decayed = param_groups_weight_decay(inner, 0.1, no_weight_decay_list=inner.no_weight_decay())
    model = wrap(inner)
    assert chosen(model, on=WEIGHTS) == chosen(model, on=decayed["params"])


def test_weights_leaves_out_a_marked_parameter_and_keyword():
    model = nn.ParameterDict({name: torch.ones(2, 2) for name in ("A_log", "position_table", "weight")})
    model["A_log"]._no_weight_decay = True
    model.no_weight_decay_keywords = lambda: {"table"}
    assert chosen(model, on=WEIGHTS) == ["weight"] and len(chosen(model)) == 3


def test_exclude_takes_a_models_own_list_though_it_names_what_is_not_there():
    model = vit()
    assert "dist_token" in model.no_weight_decay() and not hasattr(model, "dist_token")
    assert set(chosen(model)) - set(chosen(model, exclude=model.no_weight_decay())) == {"pos_embed", "cls_token"}
    with pytest.raises(ValueError, match="'pos_embedd' matches no"):
        chosen(model, exclude={"pos_embedd"})


def test_a_state_that_covers_a_marked_parameter_loads_once_it_is_named():
    model = vit()
    state = attach(model, GaussianPrior(strength=2), on=[WEIGHTS, model.pos_embed]).state_dict()
    with pytest.raises(ValueError, match=r"name it in on=.*free of weight decay.*\['pos_embed'\]"):
        attach(model, UNIT, on=WEIGHTS).load_state_dict(state)
    priors = attach(model, UNIT, on=[WEIGHTS, "pos_embed"])
    before = priors.penalty()
    priors.load_state_dict(state)
    assert priors.penalty() == 2 * before
