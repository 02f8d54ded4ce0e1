"""A few real steps in the frameworks that people train with."""

import pytest
import torch
from support import assert_close

import torch_foreach as fe

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    except OSError:
        pytest.skip(f"{MINILM} cannot be downloaded")
    texts = ["a fine film", "a dull film", "what a joy", "what a bore"]
    data = [dict(tokenizer(text), labels=index % 2) for index, text in enumerate(texts)]

    def losses(kind):
        transformers.set_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)
        settings = transformers.TrainingArguments(
            tmp_path,
            max_steps=5,
            per_device_train_batch_size=4,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model,
            settings,
            train_dataset=data,
            processing_class=tokenizer,
            optimizer_cls_and_kwargs=(kind, {"lr": 2e-4}),
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    ours = losses(fe.optim.AdamW)
    assert ours == pytest.approx(losses(torch.optim.AdamW), abs=1e-3)
    assert ours[-1] < ours[0]


@pytest.mark.filterwarnings("ignore")
def test_lightning_with_clipping():
    lightning = pytest.importorskip("lightning")

    def trained(kind):
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                return self.layer(batch).square().mean()

            def configure_optimizers(self):
                optimizer = kind(self.parameters(), lr=0.1)
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

        torch.manual_seed(0)
        module, quiet = (
            Module(),
            dict.fromkeys(
                ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"],
                False,
            ),
        )
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, gradient_clip_val=0.1, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4))
        return list(module.parameters())

    assert_close(trained(fe.optim.AdamW), trained(torch.optim.AdamW))
