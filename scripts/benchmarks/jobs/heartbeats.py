"""Both heartbeats in tight loops, in turns. It runs under hangwatch and the peer's launcher."""

import json
import timeit

import torch.distributed
from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

import hangwatch
from hangwatch import wire
from hangwatch.inside import pulse

torch.distributed.init_process_group("gloo")
peer = RankMonitorClient()
peer.init_workload_monitoring()
assert pulse.cells[wire.MAGIC] == wire.LAYOUT, "hangwatch is not awake"

ours, theirs = [], []
for _ in range(21):
    ours.append(timeit.timeit(hangwatch.beat, number=500_000) / 500_000 * 1e6)
    theirs.append(timeit.timeit(peer.send_heartbeat, number=3000) / 3000 * 1e6)
peer.shutdown_workload_monitoring()
print("\nmicroseconds:", json.dumps([ours, theirs]))
