"""Rewrites the logs beside it with the real libraries. It needs lightning, keras, transformers and accelerate."""

import json
import os
import shutil
import tempfile
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"
import keras
import lightning
import torch
import transformers

HERE = Path(__file__).parent
lightning.seed_everything(0)
x = torch.randn(96, 4)
y = x @ torch.tensor([[1.0], [-2.0], [0.5], [0.0]])
rows = [{"x": one, "labels": label} for one, label in zip(x, y, strict=True)]
told = {}
"""What each library itself gave as its last validation loss."""


class Linear(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), labels)}

    def training_step(self, batch):
        self.log("train_loss", loss := self(**batch)["loss"])
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self(**batch)["loss"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


with tempfile.TemporaryDirectory() as scratch:
    loader = torch.utils.data.DataLoader(rows, 16)
    logger = lightning.pytorch.loggers.CSVLogger(scratch)
    trainer = lightning.Trainer(max_epochs=6, logger=logger, log_every_n_steps=2, default_root_dir=scratch)
    trainer.fit(Linear(), loader, loader)
    shutil.copy(Path(logger.log_dir, "metrics.csv"), HERE / "metrics.csv")
    told[f"lightning {lightning.__version__}"] = trainer.callback_metrics["val_loss"].item()

    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    log = keras.callbacks.CSVLogger(str(HERE / "training.log"))
    history = model.fit(x.numpy(), y.numpy(), epochs=20, validation_split=0.25, callbacks=[log], verbose=0)
    told[f"keras {keras.__version__}"] = history.history["val_loss"][-1]

    settings = {"eval_strategy": "epoch", "logging_steps": 2, "learning_rate": 0.05, "report_to": [], "use_cpu": True}
    arguments = transformers.TrainingArguments(scratch, num_train_epochs=3, **settings)
    hugging = transformers.Trainer(Linear(), arguments, train_dataset=rows, eval_dataset=rows)
    hugging.train()
    hugging.save_state()
    shutil.copy(Path(scratch, "trainer_state.json"), HERE)
    told[f"transformers {transformers.__version__}"] = hugging.evaluate()["eval_loss"]

(HERE / "told.json").write_text(json.dumps(told, indent=2) + "\n")
