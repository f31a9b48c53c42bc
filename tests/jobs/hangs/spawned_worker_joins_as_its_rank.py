# launch = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} {file}"
# kinds = ["rendezvous"]
# mentions = ["a second time", "__main__"]
# avoids = ["same collectives"]
"""A script without a main guard evaluates on rank 0, with a DataLoader worker that is spawned."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo")  # culprit
dist.barrier()  # culprit
if dist.get_rank() == 0:
    list(DataLoader(torch.ones(40, 8), 4, num_workers=1, multiprocessing_context="spawn"))
dist.barrier()
