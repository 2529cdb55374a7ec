"""A user's own script, as the manual of format 1 shows it. Never edit it to suit a later release."""

import torch
from lightning.pytorch import LightningModule, Trainer

from llama31_bench.callbacks import MetricsLogger, MLLogger, MLPerfCallback, PreemptiveStop


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.log("reduced_train_loss", self.weight**2)
        return self.weight**2

    def validation_step(self, batch):
        self.log("val_loss", 8 - self.global_step / 128, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


settings = {"seed": 1, "submission_org": "Acme"}
MLLogger("mllog.txt")
trainer = Trainer(
    callbacks=[MLPerfCallback(1152, 1, 8192, 0, eval_every=16, configs=settings), PreemptiveStop(400)],
    logger=MetricsLogger(0, 1152, 8192, target_log_ppl=5.6),
    val_check_interval=240,
    check_val_every_n_epoch=None,
    num_sanity_val_steps=0,
    accelerator="cpu",
    max_steps=1000,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), range(1000), range(1))
