"""The job of `hangwatch demo`: DDP on two ranks, with a cache that takes its own lock twice."""

import threading
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

DAMAGED = 101


class Samples:
    def __init__(self) -> None:
        self.cache = dict(enumerate(torch.randn(256, 9)))
        self.cache_lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.cache)

    def __getitem__(self, index: int) -> torch.Tensor:
        with self.cache_lock:
            if index == DAMAGED:
                self.reload(index)
            return self.cache[index]

    def reload(self, index: int) -> None:
        with self.cache_lock:
            self.cache[index] = torch.randn(9)


def main() -> None:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = Samples()
    sampler = DistributedSampler(samples, shuffle=False)
    loader = DataLoader(samples, 4, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    for step, rows in enumerate(loader, 1):
        loss = torch.nn.functional.mse_loss(model(rows[:, :8]), rows[:, 8:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.1)
        if dist.get_rank() == 0 and step % 4 == 0:
            print(f"step {step}, loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
