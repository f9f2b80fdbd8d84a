"""Models that others wrote, built tiny."""

import torch
import transformers
from torch import nn

IDS = torch.tensor([[5, 9, 2, 7], [3, 3, 8, 4]])


def gpt2():
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    tokens = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": None}
    config = transformers.GPT2Config(n_layer=3, n_embd=8, n_head=2, **no_dropout, **tokens)
    return transformers.GPT2LMHeadModel(config).eval()


def cnn():
    relu = nn.ReLU(inplace=True)
    block = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), relu)
    return nn.Sequential(nn.Conv2d(3, 4, 3), relu, block, nn.Flatten(), nn.Linear(64, 2))
