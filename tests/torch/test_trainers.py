"""Hugging Face's Trainer and Lightning train a model with our kernels, and save checkpoints of the plain model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusewright.torch.runtime import region
from tests.torch.support import trained

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore")]
STEPS = 3


@pytest.fixture
def ran():
    """The ATen ops of each region that has run."""
    ops = []
    region.observers.append(lambda called, _: ops.extend(str(step.target) for step in called.spec.steps))
    yield ops
    region.observers.pop()


def assert_trained_alike(saved, eager, initial):
    """Compares how far each parameter has moved."""
    for name, start in initial.state_dict().items():
        got, want = (model.state_dict()[name].cpu() - start for model in (saved, eager))
        assert want.any() and (got - want).norm() <= 1e-3 * want.norm(), name


def test_hugging_face_s_trainer(hardware, tmp_path, ran):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    initial = trained(transformers.LlamaForCausalLM(config))
    rows = [{"input_ids": x, "labels": x, "unused": "text"} for x in torch.randint(64, (4 * STEPS, 12))]

    def train(model, folder):
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=hardware == "cpu",
            disable_tqdm=True,
            report_to="none",
        )
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    eager, model = copy.deepcopy(initial), copy.deepcopy(initial)
    want = train(eager, tmp_path / "eager")
    assert not ran
    model.compile(backend="fusewright")
    assert train(model, tmp_path / "ours") == pytest.approx(want, rel=1e-5)
    assert ran.count("aten.silu_backward.default") == STEPS
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "ours" / f"checkpoint-{STEPS}")
    assert_trained_alike(saved, eager, initial)


def test_lightning(hardware, tmp_path, ran):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))

        def forward(self, x):
            return self.layers(x)

        def training_step(self, batch):
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    initial = trained(Model())
    batches = torch.utils.data.DataLoader([(torch.randn(8), row % 4) for row in range(6 * STEPS)], batch_size=6)

    def train(model):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(accelerator=hardware, devices=1, max_epochs=1, default_root_dir=tmp_path, **quiet)
        trainer.fit(model, batches)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return trainer.callback_metrics["loss"].item()

    eager, model = copy.deepcopy(initial), copy.deepcopy(initial)
    want = train(eager)
    assert not ran
    model.compile(backend="fusewright")
    assert train(model) == pytest.approx(want, rel=1e-5)
    assert ran.count("aten.gelu_backward.default") == STEPS
    assert_trained_alike(Model.load_from_checkpoint(tmp_path / "last.ckpt"), eager, initial)
