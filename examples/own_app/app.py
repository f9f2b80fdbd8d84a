"""A Hydra app of your own that uses the installed config groups. Copy this folder anywhere.

python app.py access=detached aux_loss.deep_supervision.weight=1e-3
"""

import hydra
import torch
import torch.nn.functional as F
from torch import nn

import accessmix as am


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg):
    am.configure(cfg.access)
    torch.manual_seed(0)
    x = torch.randn(256, 2)
    y = (x[:, 0] * x[:, 1] > 0).long()
    net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))

    model = am.WithAuxLosses(net, cfg.aux_loss).materialize(x, aux_inputs={"target": y})
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(cfg.steps):
        out, losses = model(x, aux_inputs={"target": y})
        optimizer.zero_grad()
        losses.combine(F.cross_entropy(out, y)).backward()
        optimizer.step()
        if step in (0, cfg.steps - 1):
            print(f"step {step}:", *(f"{name} {part:.3f}" for name, part in losses.parts.items()))
    print(f"flag: {am.AccessMixin.is_access_enabled()}")


if __name__ == "__main__":
    main()
