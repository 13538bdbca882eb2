"""What a config holds: each key with its type, default and limits."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple


class Range(NamedTuple):
    low: float
    high: float


MAX_PARAMETERS = 50_000_000
MAX_STEPS = 10_000_000
MAX_VALUES = 100_000_000  # in the generated data, or in one batch's activations

Positive = Annotated[float, Range(1e-12, 1e12)]
Strength = Annotated[float, Range(0, 1e12)]
Number = Annotated[float, Range(-1e12, 1e12)]
Count = Annotated[int, Range(1, 1_000_000)]


@dataclass(frozen=True)
class Data:
    name: Literal["diabetes", "digits", "line", "mnist", "fashion-mnist"]
    train_size: Annotated[int, Range(2, 1_000_000)] | None = None
    folder: str = "data"
    beta: list[Number] = field(default_factory=lambda: [2.0])
    noise: Strength = 1.0


@dataclass(frozen=True)
class Model:
    kind: Literal["linear", "mlp"] = "linear"
    hidden: list[Annotated[int, Range(1, 10_000)]] = field(default_factory=lambda: [100])


@dataclass(frozen=True)
class Training:
    optimizer: Literal["adam", "sgd", "adamw"] = "adam"
    lr: Positive = 0.01
    momentum: Annotated[float, Range(0, 0.9999)] = 0.9
    weight_decay: Strength = 0.0
    schedule: Literal["cosine", "constant"] = "cosine"
    epochs: Annotated[int, Range(1, 100_000)] = 100
    batch_size: Count = 32
    apply: Literal["bind", "penalty"] = "bind"
    mse_noise: Positive | None = None


@dataclass(frozen=True)
class PriorConfig:
    kind: Literal["gaussian", "laplace", "elastic-net", "group-laplace"]
    scale: Positive | None = None
    strength: Strength | None = None
    gaussian_scale: Positive | None = None
    gaussian_strength: Strength | None = None
    loc: Number | None = None
    dim: Annotated[int, Range(0, 1)] | None = None
    on: str = "weights"


@dataclass(frozen=True)
class Tuner:
    kind: Literal["none", "evidence", "sparsity", "selection"] = "none"
    target: Annotated[float, Range(0, 1)] | None = None
    counting: Literal["zeros", "flops", "parameters"] | None = None
    significance: Annotated[float, Range(0, 1)] | None = None


@dataclass(frozen=True)
class Config:
    data: Data
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    model: Model = field(default_factory=Model)
    training: Training = field(default_factory=Training)
    tuner: Tuner = field(default_factory=Tuner)
    priors: list[PriorConfig] = field(default_factory=list)
