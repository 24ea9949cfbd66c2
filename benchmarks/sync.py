"""Bytes and time of one sync: torchrun --nproc-per-node 2 -m benchmarks.sync"""

import statistics
import time

import torch
import torch.distributed as dist

import torchnorm
from torchnorm.normalizers.base import learned_buffers

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for features in (48, 235, 21168):
        agent = torch.nn.ModuleList([torchnorm.ObsNorm(features), torchnorm.RewardNorm()])
        seconds = []
        for _ in range(100):
            agent[0].update(torch.randn(8, features))
            dist.barrier()
            start = time.perf_counter()
            torchnorm.sync(agent)
            seconds.append(time.perf_counter() - start)
        sent = sum(b.nbytes for norm in agent for b in learned_buffers(norm).values())
        if dist.get_rank() == 0:
            print(
                f"{features} features: {sent} bytes a rank, "
                f"{1e3 * statistics.median(seconds):.1f} ms"
            )
    dist.destroy_process_group()
