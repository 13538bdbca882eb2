"""Small stock models, each with a function from a batch size to an input."""

import pytest
import torch


def images(size):
    return lambda batch: torch.randn(batch, 3, size, size)


def tokens(batch):
    return torch.randint(1, 50, (batch, 4 + batch))


def resnet():
    models = pytest.importorskip("torchvision.models")
    return models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], num_classes=5, width_per_group=8), images(32)


def mobilenet():
    return pytest.importorskip("torchvision.models").mobilenet_v3_small(num_classes=5, width_mult=0.5), images(32)


def densenet():
    return pytest.importorskip("torchvision.models").DenseNet(4, (2, 2), 8, num_classes=5), images(32)


def shufflenet():
    models = pytest.importorskip("torchvision.models")
    return models.ShuffleNetV2([2, 2, 2], [8, 16, 24, 32, 40], num_classes=5), images(32)


def vit():
    build = pytest.importorskip("timm.models").VisionTransformer
    return build(16, 8, num_classes=5, embed_dim=24, depth=2, num_heads=3, init_values=0.1), images(16)


def language_model(name, config, **settings):
    transformers = pytest.importorskip("transformers")
    settings = dict(vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=4) | settings
    return getattr(transformers, name)(getattr(transformers, config)(**settings)), tokens


def bert(**settings):
    return language_model("BertForMaskedLM", "BertConfig", intermediate_size=48, **settings)


def gpt2(**settings):
    return language_model("GPT2LMHeadModel", "GPT2Config", bos_token_id=0, eos_token_id=0, **settings)


def llama(**settings):
    settings = dict(intermediate_size=48, num_key_value_heads=2) | settings
    return language_model("LlamaForCausalLM", "LlamaConfig", **settings)


STOCK = [resnet, mobilenet, densenet, shufflenet, vit, bert, gpt2, llama]
