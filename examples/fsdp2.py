"""Deep supervision under FSDP2, with activation checkpointing.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from data import digits
from models import DeepMLP
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import accessmix as am

ranks = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (ranks,))

torch.manual_seed(0)
net = DeepMLP(depth=6, width=64)
net.blocks.checkpointing = True
term = am.Term(
    "blocks.{1,3}/preactivation", F.cross_entropy, head=nn.Linear(64, 10), inputs=["target"]
)
model = am.WithAuxLosses(net, {"deep": term}).to(device)
for block in net.blocks:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)  # The wrapper is the root, so that the heads are sharded too.

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
train = digits()[0]
sampler = DistributedSampler(train)
for epoch in range(4):
    sampler.set_epoch(epoch)
    for batch in DataLoader(train, 32, sampler=sampler, drop_last=True):
        x, target = batch["x"].to(device), batch["target"].to(device)
        out, losses = model(x, aux_inputs={"target": target})
        main = F.cross_entropy(out, target)
        optimizer.zero_grad()
        losses.combine(main).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: main {main.item():.3f}, deep {losses.parts['deep']:.3f}")
dist.destroy_process_group()
