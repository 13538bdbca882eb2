"""Lightning, accelerate, Trainer, Opacus and PEFT give the weights of the plain loop."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from tests.loops.plain import ADAM, SGD, STEPS, plain, set_up
from tests.problems import assert_same_weights, batches, flat, mlp, train
from torchprior import GaussianPrior, LaplacePrior, attach

pytestmark = pytest.mark.filterwarnings("ignore")


def examples(dtype=torch.float64):
    return TensorDataset(*map(torch.cat, zip(*batches(STEPS, dtype=dtype), strict=True)))


def lightning_module(make_prior, way, seed=0):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(seed=seed)
            self.priors = attach(self.net, make_prior(self.net))

        def training_step(self, batch):
            return mse_loss(self.net(batch[0]), batch[1]) + self.priors.penalty()

        def configure_optimizers(self):
            optimizer = ADAM(self.parameters())
            if way == "bind":
                self.priors.bind(optimizer)
            return optimizer

        def on_save_checkpoint(self, checkpoint):
            checkpoint["priors"] = self.priors.state_dict()

        def on_load_checkpoint(self, checkpoint):
            self.priors.load_state_dict(checkpoint["priors"])

    return Module()


def lightning_fit(module, epochs=1, parts=1, resume=None):
    import lightning

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, accumulate_grad_batches=parts, **quiet)
    trainer.fit(module, DataLoader(examples(), 8 // parts), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("parts", [1, 2])
def test_lightning(prior, way, parts):
    module = lightning_module(lambda _: prior, way)
    lightning_fit(module, parts=parts)
    assert_same_weights(flat(module), plain(prior, way))


def toward_start(model):
    return LaplacePrior(strength=0.05, loc=model.state_dict())


def test_lightning_resumes(tmp_path, way):
    whole, first, second = (lightning_module(toward_start, way, seed) for seed in (0, 0, 1))
    lightning_fit(whole, epochs=2)
    lightning_fit(first).save_checkpoint(tmp_path / "last.ckpt")
    lightning_fit(second, epochs=2, resume=tmp_path / "last.ckpt")
    assert torch.equal(flat(second), flat(whole)) and (second.priors.sparsity() > 0) == (way == "bind")


def test_fabric(prior):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu")
    model = mlp(torch.float32)
    wrapped, optimizer = fabric.setup(model, ADAM(model.parameters()))
    attach(model, prior).bind(optimizer)
    found = train(wrapped, optimizer, batches(STEPS, dtype=torch.float32))
    assert_same_weights(found, plain(prior, "bind", dtype=torch.float32))


@pytest.mark.parametrize("bind_first", [False, True])
def test_accelerate(prior, way, bind_first):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, priors = set_up(prior, way if bind_first else "later")
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(examples(), 4))
    if way == "bind" and not bind_first:
        priors.bind(optimizer)
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(x), y) + priors.penalty())
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(flat(model), plain(prior, way))


def test_accelerate_saves_the_priors(tmp_path):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), mlp()
    priors = attach(model, toward_start(model))
    accelerator.register_for_checkpointing(priors)
    accelerator.save_state(tmp_path)
    priors.load_state_dict(attach(model, toward_start(mlp(seed=1))).state_dict())
    assert priors.sparsity() == 0
    accelerator.load_state(tmp_path)
    assert priors.sparsity() == 1


class WithLoss(nn.Module):
    def __init__(self, make_prior, seed=0):
        super().__init__()
        self.net = mlp(seed=seed)
        self.priors = attach(self.net, make_prior(self.net))

    def forward(self, x, labels):
        return {"loss": mse_loss(self.net(x), labels) + self.priors.penalty()}


def trainer_for(model, folder, way, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        **{"use_cpu": True, "report_to": [], "disable_tqdm": True, "train_sampling_strategy": "sequential"},
        **{"learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0, "num_train_epochs": 1},
        **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, **options},
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"x": x, "labels": y} for x, y in examples()])
    trainer.create_optimizer()
    optimizer, priors = trainer.optimizer, model.priors
    if way == "bind":
        priors.bind(optimizer)
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"priors": priors.state_dict()})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: priors.load_state_dict(state["priors"]))
    return trainer


def test_trainer(tmp_path, prior, way):
    model = WithLoss(lambda _: prior)
    trainer_for(model, tmp_path, way, save_strategy="no").train()
    assert_same_weights(flat(model), plain(prior, way))


def test_trainer_resumes(tmp_path, way):
    whole, second = WithLoss(toward_start), WithLoss(toward_start, seed=1)
    trainer_for(whole, tmp_path, way, save_steps=15).train()
    trainer_for(second, tmp_path, way, save_strategy="no").train(str(tmp_path / "checkpoint-15"))
    assert torch.equal(flat(second), flat(whole)) and (second.priors.sparsity() > 0) == (way == "bind")


def private(model, optimizer):
    import opacus

    settings = {"noise_multiplier": 0, "max_grad_norm": 1e6, "poisson_sampling": False}
    loader = DataLoader(examples(torch.float32), 8)
    return opacus.PrivacyEngine().make_private(module=model, optimizer=optimizer, data_loader=loader, **settings)


@pytest.mark.parametrize("bind_first", [False, True])
def test_opacus_applies_a_bound_prior(prior, bind_first):
    model, optimizer, priors = set_up(prior, "bind" if bind_first else "later", SGD, mlp(torch.float32))
    model, optimizer, loader = private(model, optimizer)
    if not bind_first:
        priors.bind(optimizer)
    assert_same_weights(train(model, optimizer, loader), plain(prior, "bind", SGD, torch.float32), 1e-5)


def test_opacus_would_drop_a_penalty(prior):
    model, optimizer, priors = set_up(prior, "penalty", model=mlp(torch.float32))
    with pytest.raises(RuntimeError, match="Opacus.*bind"):
        train(*private(model, optimizer), priors.penalty)


def test_peft(way):
    import peft

    results = []
    for decay in (0.05, 0):
        model = mlp()
        body = attach(model, GaussianPrior(strength=1))
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"]))
        assert body.penalty() == 0  # It is still attached, and frozen.
        make = partial(ADAM, weight_decay=decay)
        model, optimizer, priors = set_up(GaussianPrior(strength=0.05 - decay), "none" if decay else way, make, model)
        results.append(train(model, optimizer, batches(STEPS), priors.penalty))
    assert_same_weights(*results)
