"""`python write_richer_pickle.py FILE` wrote the pickle of format 5."""

import sys

import torch
from torch import nn

import accessmix as am

if __name__ == "__main__":
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(5, 4)
    mixed = {"module": nn.Bilinear(4, 4, 4), "inputs": {"input2": {"site": "0", "call": 0}}}
    head = [torch.sin, mixed, am.heads.ReverseGradient(), {"module": "2", "frozen": True}]
    keys = {"term": "queue", "stage": 1, "teacher": "average"}
    terms = {
        "queue": am.Term("1", am.losses.InfoNCE(0.5, 8), head=head, inputs=[keys], lr=0.5),
        "view": am.Term({"term": "queue", "teacher": "view"}, am.losses.Dispersive()),
        "joined": am.Term(
            {"site": "{0,2}", "reduction": "cat"}, am.losses.L2(), metrics={"mean": torch.mean}
        ),
    }
    average = am.Teacher(ema=[0.5, 0.9], ramp=3, mode="train")
    model = am.WithAuxLosses(net, terms, teacher={"average": average, "view": am.View()})
    optimizer = torch.optim.SGD(model.materialize(x).param_groups(), 0.1)
    for _ in range(2):
        model(x)[1].total.backward()
        optimizer.step(), optimizer.zero_grad()
    torch.save({"model": model, "x": x, "parts": model(x)[1].parts}, sys.argv[1])
