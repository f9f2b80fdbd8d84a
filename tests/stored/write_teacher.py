"""`python write_teacher.py FOLDER` wrote the teachers here, with the code of their format."""

import sys
from pathlib import Path

import torch
import transformers

import accessmix as am

if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.4}
    config = transformers.Gemma2Config(vocab_size=11, final_logit_softcapping=3.0, **sizes)
    model, folder = transformers.Gemma2ForCausalLM(config).eval(), Path(sys.argv[1])
    loader = [{"input_ids": torch.tensor([ids])} for ids in ([1, 2, 3], [4, 5, 6, 7])]
    am.dump_teacher(model, loader, folder / "exact", progress=False)
    am.dump_teacher(model, loader, folder / "top", top_k=3, progress=False)
    torch.save(model(**loader[0]).logits.detach(), folder / "logits.pt")
