"""Three attempts under SLURM: it trains until it is requeued, then deadlocks, then completes."""

import os
import threading
import time

import pytorch_lightning as pl
import torch

from hangwatch.lightning import HangWatch

ATTEMPT, RANK = int(os.environ.get("SLURM_RESTART_COUNT", 0)), int(os.environ["SLURM_PROCID"])


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.lock, self.loaded = threading.Lock(), 0

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        self.loaded += 1
        with self.lock:
            if (ATTEMPT, RANK, self.loaded) == (1, 1, 7):
                with self.lock:  # culprit
                    pass
        return torch.ones(4)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def on_train_start(self):
        self.first = self.global_step
        self.print(f"attempt {ATTEMPT} starts at step {self.first}")

    def training_step(self, batch):
        time.sleep(0.05)
        if self.global_step == self.first + 5:
            self.print(f"attempt {ATTEMPT} has a checkpoint")
            self.trainer.should_stop = ATTEMPT == 2
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = pl.Trainer(
    accelerator="cpu",
    num_nodes=2,
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_progress_bar=False,
    callbacks=[
        HangWatch(timeout="10m", on_stall="requeue", restarts=3),
        pl.callbacks.ModelCheckpoint("checkpoints", save_last=True, every_n_train_steps=4),
    ],
)
trainer.fit(Model(), torch.utils.data.DataLoader(Samples(), num_workers=1), ckpt_path="last")
print(f"rank {RANK} is done")
