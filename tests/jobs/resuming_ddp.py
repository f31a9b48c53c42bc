"""DDP with checkpoints. On a fresh start, a worker of rank 1 deadlocks after step 6."""

import os
import threading

import torch
import torch.distributed as dist

import hangwatch

STEPS, CHECKPOINT = 12, "checkpoint.pt"


class Samples(torch.utils.data.Dataset):
    def __init__(self, damaged):
        self.damaged, self.lock = damaged, threading.Lock()

    def __getitem__(self, index):
        with self.lock:
            if index == self.damaged:
                with self.lock:  # culprit
                    pass
        return torch.ones(4)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
done = torch.load(CHECKPOINT)["step"] if os.path.exists(CHECKPOINT) else 0
print(f"rank {dist.get_rank()} starts at step {done}")
samples = Samples(damaged=6 if dist.get_rank() == 1 and not done else None)
loader = torch.utils.data.DataLoader(samples, sampler=range(done, STEPS), num_workers=1)
for step, batch in enumerate(loader, done + 1):
    model(batch).sum().backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 4 == 0:
        with hangwatch.atomic_write(CHECKPOINT) as file:
            torch.save({"step": step}, file)
print(f"rank {dist.get_rank()} is done")
dist.destroy_process_group()
