"""A hand-written FSDP2 loop on 4-bit weights, which knows nothing of this project."""

import os
import sys

import bitsandbytes as bnb
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
frozen = bnb.nn.Linear4bit(256, 256, bias=False, quant_type="nf4").to("cpu")
model = nn.Sequential(frozen, nn.Linear(256, 4))
for unit in (*model, model):
    fully_shard(unit)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(dist.get_rank())
for _ in range(3):
    model(torch.randn(2, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
model.state_dict()
if os.environ["RANK"] == "0":
    print("imported:", *{name.split(".")[1] for name in sys.modules if "qfsdp_matrix." in name})
