"""A model and an optimizer step compiled by Inductor. With `hang`, a metric takes its lock twice."""

import sys
import threading

import torch
from torch._dynamo.utils import counters

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
forward, step = torch.compile(model, fullgraph=True), torch.compile(optimizer.step)
lock = threading.Lock()


def flush_metrics():
    with lock:  # culprit
        pass


for number, rows in enumerate(torch.utils.data.DataLoader(torch.randn(256, 9), batch_size=4)):
    loss = torch.nn.functional.mse_loss(forward(rows[:, :8]), rows[:, 8:])
    optimizer.zero_grad()
    loss.backward()
    step()
    with lock:
        if number == 30 and "hang" in sys.argv:
            flush_metrics()
print("result:", loss.item(), counters["stats"]["unique_graphs"], "graphs", sum(counters["graph_break"].values()), "breaks")
