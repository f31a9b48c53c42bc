"""Training that computes throughout. For each line "STEPS LAYERS" it prints the time per step."""

import itertools
import sys
import time

import torch
from torch.utils.data import DataLoader

torch.manual_seed(0)
layer = torch.nn.Linear(128, 128)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
rows = torch.randn(64, 128)
batches = iter(DataLoader(rows, batch_sampler=itertools.repeat(list(range(len(rows))))))

for line in sys.stdin:
    steps, layers = map(int, line.split())
    began = time.perf_counter()
    for batch in itertools.islice(batches, steps):
        optimizer.zero_grad()
        sum(layer(batch).tanh().mean() for _ in range(layers)).backward()  # type: ignore[union-attr]
        optimizer.step()
    print("seconds:", (time.perf_counter() - began) / steps)
