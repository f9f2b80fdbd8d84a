"""Why isn't this training? A fault is planted halfway through a run, and a monitor finds it."""

import torch
import torch.nn.functional as F
from common import save
from data import digits
from torch import nn
from torch.utils.data import DataLoader

import accessmix as am

torch.manual_seed(0)
model = nn.Sequential()
for index in range(10):
    model.add_module(f"linear{index}", nn.Linear(64, 64))
    model.add_module(f"norm{index}", nn.Sequential(nn.LayerNorm(64), nn.ReLU()))
model.add_module("classifier", nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
loader = DataLoader(digits()[0], 32, shuffle=True)

with am.monitor(model, nn.Linear, every=2) as monitor:
    for epoch in range(6):
        if epoch == 3:
            # The fault, as from a checkpoint in the wrong units. The LayerNorm after it hides it
            # from the loss, but that layer has all but stopped learning.
            with torch.no_grad():
                for parameter in model.linear6.parameters():
                    parameter *= 1000
        for batch in loader:
            loss = F.cross_entropy(model(batch["x"]), batch["target"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

print(monitor.summary())
save(monitor.plot_heatmap(), "fault_heatmap.png")
save(monitor.plot_depth(grad=True), "fault_depth.png")
save(monitor.plot_over_time(), "fault_over_time.png")
