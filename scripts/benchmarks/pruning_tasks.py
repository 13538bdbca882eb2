"""The data, networks and training runs of the pruning benchmark."""

from collections.abc import Callable
from functools import cache, partial
from pydoc_data.topics import topics
from typing import NamedTuple

import mnist
import torch
from torch import nn

BERT = "google/bert_uncased_L-2_H-128_A-2"
CONTEXT = 48  # characters, or word pieces
MASKED = 6  # word pieces hidden in each passage
MASK = 103  # the number of BERT's [MASK] token


def clothes(folder):
    return mnist.load(folder / "fashion-mnist")


def manual():
    """Return Python's reference manual as a training text and a test text. Its topics repeat some paragraphs."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return [" ".join(p for i, p in enumerate(paragraphs) if (i % 10 == 0) == test) for test in (False, True)]


@cache
def characters(_):
    train, test = (torch.tensor(list(text.encode("ascii", "ignore"))) for text in manual())
    train, test = train.unfold(0, CONTEXT + 1, 1), test.unfold(0, CONTEXT + 1, CONTEXT)
    return train[:, :-1], train[:, 1:], test[:, :-1], test[:, 1:]


@cache
def masked_words(_):
    from transformers import BertTokenizer

    tokenizer, generator, parts = BertTokenizer.from_pretrained(BERT), torch.Generator().manual_seed(0), []
    for text, stride in zip(manual(), (4, CONTEXT // 2), strict=True):
        passages = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, CONTEXT, stride)
        places = torch.rand(passages.shape, generator=generator).topk(MASKED).indices.sort().values
        parts += [passages.scatter(1, places, MASK), passages.gather(1, places)]
    return parts


def mlp():
    return nn.Sequential(nn.Linear(784, 160), nn.ReLU(), nn.Linear(160, 160), nn.ReLU(), nn.Linear(160, 10))


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    blocks = *block(1, 16), *block(16, 32), *block(32, 64)
    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *blocks, nn.Flatten(), nn.Linear(1024, 10))


class Transformer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.characters, self.places = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, x):
        h, mask = self.characters(x) + self.places.weight, nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            h = block(h, mask, is_causal=True)
        return self.head(h)


class Bert(nn.Module):
    """BERT-Tiny, which predicts the masked words. Only its encoder trains."""

    def __init__(self):
        from transformers import BertForMaskedLM

        super().__init__()
        whole = BertForMaskedLM.from_pretrained(BERT, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        self.bert, self.head = whole.bert, whole.cls
        whole.requires_grad_(False).bert.encoder.requires_grad_(True)

    def forward(self, x):
        return self.head(self.bert(x).last_hidden_state[x == MASK])


def matrices(model):
    """Name the trainable weights of the linear and convolutional layers."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return [name for name, p in model.named_parameters() if p.ndim > 1 and p.requires_grad and id(p) not in tables]


def gains(model):
    return [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]


class Network(NamedTuple):
    build: Callable
    data: Callable  # data folder -> train inputs, targets, test inputs, targets
    batch: int


class Run(NamedTuple):
    network: Network
    optimizer: str
    rate: float
    steps: int
    after: "Run | None" = None  # the dense run that trained the network first
    cosine: bool = True  # Otherwise the rate is constant.
    target: float = 0.9
    pruned: Callable = matrices


OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, momentum=0.9, weight_decay=1e-4, fused=True),
    "AdamW": partial(torch.optim.AdamW, fused=True),
}
MLP, CNN, TEXT = Network(mlp, clothes, 128), Network(cnn, clothes, 48), Network(Transformer, characters, 12)
TRAINED_MLP, TRAINED_CNN = Run(MLP, "AdamW", 2e-3, 3000), Run(CNN, "SGD", 0.05, 1500)
TRAINED_TEXT = Run(TEXT, "AdamW", 6e-3, 1000)
RUNS = {
    "MLP, from scratch": TRAINED_MLP,
    "MLP, trained": Run(MLP, "AdamW", 2e-4, 600, TRAINED_MLP),
    "MLP, trained, short": Run(MLP, "SGD", 0.01, 300, TRAINED_MLP, cosine=False),
    "CNN, from scratch": TRAINED_CNN,
    "CNN, trained": Run(CNN, "SGD", 2e-3, 600, TRAINED_CNN),
    "CNN, trained, short": Run(CNN, "AdamW", 1e-3, 300, TRAINED_CNN),
    "Transformer, from scratch": TRAINED_TEXT,
    "Transformer, trained": Run(TEXT, "AdamW", 1e-4, 600, TRAINED_TEXT, cosine=False),
    "Transformer, trained, short": Run(TEXT, "AdamW", 1e-3, 300, TRAINED_TEXT),
    "BERT-Tiny, pretrained": Run(Network(Bert, masked_words, 8), "AdamW", 3e-4, 400),
}
FURTHER_RUNS = {
    "MLP, from scratch, 97%": TRAINED_MLP._replace(target=0.97),
    "CNN, from scratch, 97%": Run(CNN, "AdamW", 5e-3, 1500, target=0.97),
    "CNN, trained, 60% of the gains": Run(CNN, "AdamW", 1e-3, 315, TRAINED_CNN, target=0.6, pruned=gains),
    "MLP, from scratch under SGD": Run(MLP, "SGD", 0.05, 2000),
    "CNN, from scratch, short": Run(CNN, "AdamW", 5e-3, 300),
    "Transformer, from scratch, short": Run(TEXT, "AdamW", 1e-2, 300),
}
