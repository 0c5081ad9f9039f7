"""A user's script, which knows nothing of the audit. Its scale is in no state dict."""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.scale = torch.full((16,), 0.5)

    def forward(self, x):
        return super().forward(x) * self.scale


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(Scaled()))
    if os.environ.get("EVALUATE_FIRST"):
        with torch.no_grad():
            for _ in range(3):
                model(torch.ones(16))
        model.reshard()
        time.sleep(2)  # in which the audit prints its first report
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    norm = nn.LayerNorm(16)  # which the loader's worker calls, and is no model of the job's
    batches = torch.utils.data.DataLoader(
        torch.randn(5, 16),
        num_workers=1,
        collate_fn=lambda rows: norm(rows[0]).detach(),
        multiprocessing_context="fork",
    )
    for batch in batches:
        model(batch).sum().backward()
        optimizer.step()
    model.state_dict()
    # In a file of its own, since two ranks' children would mix their words on one stream.
    child = "import os; print(os.environ.get('QFSDP_AUDIT_FOLDER'))"
    with open(f"{store}.child-{rank}", "w") as file:
        subprocess.run([sys.executable, "-c", child], stdout=file, check=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), sys.argv[1])
    else:
        torch.multiprocessing.spawn(main, (sys.argv[1],), 2)
