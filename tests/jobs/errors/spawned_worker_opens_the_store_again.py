# kinds = ["exception"]
# mentions = ["__main__"]
# avoids = ["port of its own"]
"""A script without a main guard makes its own store, and has a worker that is spawned."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo", rank=0, world_size=1)  # culprit
list(DataLoader(torch.ones(40, 8), 4, num_workers=1, multiprocessing_context="spawn"))
