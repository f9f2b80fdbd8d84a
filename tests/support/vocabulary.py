"""Language models whose logits are large enough for chunks, and their losses written by hand."""

import contextlib
import copy

import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

CLASSES, WIDTH = 4099, 16
LENGTHS = (90, 41, 7, 64)


def language_model(family="llama", seed=0, classes=CLASSES, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    sizes |= {"initializer_range": 0.4, "use_cache": False, "pad_token_id": 0, "eos_token_id": 1}
    if family == "gemma2":
        sizes["final_logit_softcapping"] = 3.0
    config = transformers.AutoConfig.for_model(family, vocab_size=classes, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if (bias := model.get_output_embeddings().bias) is not None:
        bias.data.normal_()
    return model.train()


def documents(lengths=LENGTHS, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 4000, (length,), generator=generator) for length in lengths]


def padded(rows=None, side="right"):
    ids = torch.nn.utils.rnn.pad_sequence(rows or documents(), True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def packed(rows):
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    return {"input_ids": torch.cat(rows)[None], "position_ids": positions[None]}


def labels_of(batch):
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def next_token_loss(logits, batch, **options):
    labels = labels_of(batch)[:, 1:].flatten()
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels, **options)


def divergence(
    student, teacher, temperature=1.0, divergence="forward", beta=0.5, top_k=None, classes=None
):
    """The mean over rows of logits, in float64 and from probabilities."""
    q, p = ((each[:, :classes].double() / temperature).softmax(-1) for each in (student, teacher))
    if top_k is not None:
        is_top = p >= p.topk(top_k).values[:, -1:]
        q, p = (
            torch.cat([each[is_top].view(-1, top_k), (each * ~is_top).sum(-1, True)], -1)
            for each in (q, p)
        )

    def kl(a, b):
        return (a * (a / b).log()).sum(-1).mean()

    m = beta * p + (1 - beta) * q
    values = {
        "forward": kl(p, q),
        "reverse": kl(q, p),
        "jsd": beta * kl(p, m) + (1 - beta) * kl(q, m),
    }
    return (temperature**2 * values[divergence]).float()


def distilled(student, teacher, batch, **options):
    real = batch["attention_mask"] != 0
    with torch.no_grad():
        target = teacher(**batch).logits[real]
    return divergence(student(**batch).logits[real], target, **options)


def gradients_by_name(model):
    named = {n: p.grad for n, p in model.named_parameters() if "_aux_losses" not in n}
    named = {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in named.items()}
    return {name: each for name, each in named.items() if each is not None and each.any()}


def assert_same_gradients(model, reference, tolerance=1e-4):
    """Each is compared with the size of its whole tensor."""
    ours, expected = gradients_by_name(model), gradients_by_name(reference)
    assert expected
    assert list(ours) == list(expected)
    for name, each in expected.items():
        assert_close(ours[name], each, rtol=0, atol=tolerance * each.abs().max().item(), msg=name)


def with_twin(model):
    return model, copy.deepcopy(model)


class _Rows(TorchDispatchMode):
    supports_higher_order_operators = True
    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dim() > 1 and result.shape[-1] >= 4000:
            self.most = max(self.most, result.shape[:-1].numel())
        return result


@contextlib.contextmanager
def never_whole(most_rows=100):
    """Fails if any tensor has a row over the vocabulary for more tokens than that."""
    with _Rows() as rows:
        yield
    assert 0 < rows.most <= most_rows
