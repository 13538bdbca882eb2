"""The classes in docs/sparsity.md reach the target, and resume bit for bit."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from tests.problems import WithLoss, batches, flat, mlp, recipe
from tests.test_state import through_a_file
from tests.tuning.test_sparsity import build, run

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLES = [pair for batch in batches(10, dtype=torch.float32) for pair in zip(*batch, strict=True)]


@pytest.mark.parametrize("stop", [20, 35])
def test_an_averaged_copy_has_the_zeros(stop):
    def with_average(seed):
        parts, kind = build(seed=seed), recipe("sparsity.md", "SparseAverage", AveragedModel=AveragedModel)
        return *parts, kind(parts[0], multi_avg_fn=get_ema_multi_avg_fn(0.9))

    def go_on(parts, data):
        for batch in data:
            run(parts, [batch])
            parts[4].follow(parts[0], parts[3], 0.8)
        return flat(parts[4])

    first, second, data = with_average(0), with_average(1), batches(40)
    go_on(first, data[:stop])
    for part, state in zip(second, through_a_file([part.state_dict() for part in first]), strict=True):
        part.load_state_dict(state)
    average, weights = go_on(first, data[stop:]), flat(first[0])
    assert torch.equal(average == 0, weights == 0) and (average == 0).sum() == 36 and not torch.equal(average, weights)
    assert torch.equal(go_on(second, data[stop:]), average)


def test_lightning(tmp_path):
    import lightning

    def fit(seed, checkpoint=None):
        module = recipe("sparsity.md", "SparseRegressor", lightning=lightning)(mlp(torch.float32, seed))
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / str(seed), "{epoch}", save_top_k=-1)
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=5, accumulate_grad_batches=2, callbacks=[saver], **quiet
        )
        trainer.fit(module, DataLoader(EXAMPLES, 4), ckpt_path=checkpoint)
        assert module.priors.sparsity() == 0.8 and module.tuner.history[-1]["step"] == 37
        return flat(module)

    expected = fit(0)
    for epoch in (1, 3):
        assert torch.equal(fit(epoch, tmp_path / f"0/epoch={epoch}.ckpt"), expected)


def test_trainer(tmp_path):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    def fit(seed, checkpoint=None):
        arguments = TrainingArguments(
            tmp_path,
            **{"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.05, "save_steps": 12},
            **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 4},
        )
        model, callback = WithLoss(seed), recipe("sparsity.md", "Sparsify", dcp=dcp, TrainerCallback=TrainerCallback)()
        rows = [{"x": x, "labels": y} for x, y in EXAMPLES]
        Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train(checkpoint)
        assert callback.priors.sparsity() == 0.8 and callback.tuner.history[-1]["step"] == 30
        return flat(model)

    expected = fit(0)
    for step in (12, 36):
        assert torch.equal(fit(1, str(tmp_path / f"checkpoint-{step}")), expected)
