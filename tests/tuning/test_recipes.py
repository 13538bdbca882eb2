"""The recipes in ``docs/strength.md`` tune, also with ``SelectionTuner``, and resume bit for bit."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.problems import flat, recipe
from torchprior import GroupLaplacePrior, SelectionTuner, attach

pytestmark = pytest.mark.filterwarnings("ignore")
EPOCHS = 20


def network():
    return nn.Sequential(nn.Linear(5, 30), nn.Tanh(), nn.Linear(30, 1))


def selecting(on):
    """Return what turns a recipe into one for ``SelectionTuner``."""
    return {
        "attach": lambda model, _, **options: attach(model, GroupLaplacePrior(strength=1.0, dim=1), on=on, **options),
        "EvidenceTuner": SelectionTuner,
    }


def regression(name, **names):
    x = torch.randn(300, 5)
    loader = DataLoader(list(zip(x, x[:, :1].sin() + 0.3 * torch.randn(300, 1), strict=True)), 50)
    return recipe("strength.md", name, network=network, loss_fn=nn.MSELoss(), loader=loader, **names), loader


def test_an_averaged_copy(tmp_path):
    Averaged, _ = regression("Averaged")
    whole, resumed = Averaged(EPOCHS), Averaged(EPOCHS)
    for epoch in range(EPOCHS):
        if epoch == 7:
            whole.save(tmp_path / "run.pt")
        whole.epoch()
    resumed.load(tmp_path / "run.pt")
    for _ in range(7, EPOCHS):
        resumed.epoch()
    assert torch.equal(flat(resumed.average), flat(whole.average)) and resumed.tuner.history == whole.tuner.history
    x = torch.randn(1000, 5)
    assert nn.functional.mse_loss(whole.average(x), x[:, :1].sin()) < 0.09  # A line leaves 0.065 and the noise 0.09.
    assert whole.tuner.history[-1]["mse_noise"] == pytest.approx(0.3, rel=0.3)


@pytest.mark.parametrize("selects", [False, True])
def test_lightning(tmp_path, selects):
    import lightning

    def fit(**options):
        keep = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", every_n_epochs=7, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        lightning.Trainer(max_epochs=EPOCHS, callbacks=keep, accelerator="cpu", **quiet).fit(
            module := Tuned(), loader, **options
        )
        return module

    Tuned, loader = regression("Tuned", **selecting("0.weight") if selects else {})
    whole, resumed = fit(), fit(ckpt_path=tmp_path / "epoch=6.ckpt")
    assert torch.equal(flat(resumed), flat(whole)) and resumed.tuner.history == whole.tuner.history
    if selects:
        assert whole.net[0].weight.any(0).tolist() == [True, False, False, False, False]
    else:
        assert len(whole.tuner.history) == 8 and whole.tuner.history[-1]["mse_noise"] == pytest.approx(0.3, rel=0.3)
    assert Tuned.load_from_checkpoint(tmp_path / "epoch=6.ckpt").priors.penalty() > 0


@pytest.mark.parametrize("selects", [False, True])
def test_trainer(tmp_path, selects):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def fit(checkpoint=None):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_positions=5, n_embd=8, n_layer=1, n_head=1))
        options = {"learning_rate": 0.01, "num_train_epochs": 4, "save_steps": 2, "use_cpu": True, "disable_tqdm": True}
        callback = TunePriors(tokens=32 * 4)
        Trainer(model, TrainingArguments(tmp_path, **options), train_dataset=texts, callbacks=[callback]).train(
            checkpoint
        )
        return flat(model).tolist(), callback.tuner.history

    TunePriors = recipe("strength.md", "TunePriors", **selecting("*.wpe.weight") if selects else {})
    texts = [{"input_ids": ids, "labels": ids} for ids in (torch.randint(9, (32, 1)) + torch.arange(5)) % 9]
    whole = fit()
    assert [update["epoch"] for update in whole[1]] == [1, 2, 3] and ("kept" in whole[1][-1]) == selects
    for step in (6, 8):  # within an epoch, and on its last step
        assert fit(str(tmp_path / f"checkpoint-{step}")) == whole
