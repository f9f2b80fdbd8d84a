"""One contender beside hand-written hooks, in a process of its own, as some patch torch."""

import gc
import json
import sys
import time
import timeit
from importlib.metadata import version

import torch
from timing import added, interleave, ratios
from torch import nn

LAYERS = 48


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(LAYERS))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def hooks(model, x, keep=torch.Tensor.clone):
    def run():
        kept = []
        handles = [
            m.register_forward_hook(lambda m, a, out: kept.append(keep(out))) for m in model.layers
        ]
        model(x)
        for handle in handles:
            handle.remove()
        return kept

    return run


def accessmix(model, x):
    import accessmix as am

    def run():
        with am.capture(model, "layers.*") as kept:
            model(x)
        return list(kept.values())

    return run


def accessmix_prepared(model, x):
    """The same capture is entered for each pass, so the model is untouched between passes."""
    import accessmix as am

    kept = am.capture(model, "layers.*")

    def run():
        with kept:
            model(x)
        values = list(kept.values())
        kept.clear()
        return values

    return run


def nnsight(model, x):
    from nnsight import NNsight

    wrapped = NNsight(model)

    def run():
        kept = []
        with wrapped.trace(x):
            for layer in wrapped.layers:
                kept.append(layer.output)
        return kept

    return run


def transformer_lens(model, x):
    from transformer_lens.hook_points import HookPoint
    from transformer_lens.HookedRootModule import HookedRootModule

    class Hooked(HookedRootModule):
        def __init__(self):
            super().__init__()
            self.layers = model.layers
            self.points = nn.ModuleList(HookPoint() for _ in model.layers)
            self.setup()

        def forward(self, x):
            for layer, point in zip(self.layers, self.points, strict=True):
                x = point(layer(x))
            return x

    hooked = Hooked()
    return lambda: list(hooked.run_with_cache(x)[1].values())


def tdhook(model, x):
    from tdhook.latent import ActivationCaching
    from tensordict import TensorDict

    def run():
        context = ActivationCaching(r"layers\.\d+").prepare(model)
        with context as hooked:
            hooked(TensorDict({"input": x}))
            return [context.cache[f"layers.{index}"] for index in range(LAYERS)]

    return run


def torchlens(model, x):
    from torchlens import extract

    return lambda: list(
        extract(model, x, [f"linear_{n}_{n}" for n in range(1, LAYERS + 1)]).values()
    )


def hooks_without_a_copy(model, x):
    return hooks(model, x, keep=lambda out: out)


def capture_cost(name):
    plain, x = Chain(), torch.randn(8, 64)

    def chain():
        # The weights nearly fill a cache, so copies of them would run at speeds of their own.
        twin = Chain()
        twin.load_state_dict(plain.state_dict(), assign=True)
        return twin

    runs = {
        "plain": lambda: plain(x),
        "hooks": hooks(chain(), x),
        name: globals()[name](chain(), x),
    }
    expected = runs["hooks"]()
    torch.testing.assert_close(runs[name](), expected, rtol=0, atol=0)
    slow = name == "torchlens"
    rounds = 9 if slow else 200 if name.startswith("accessmix") else 60  # Ours have a target.
    # A collection of all that torch has imported takes far longer than a round, and empties the
    # processor's caches. Objects that the contenders make are collected as usual.
    gc.freeze()
    # No contender waits for anything, so CPU time is its whole cost, less what other programs take.
    seconds = interleave(runs, rounds, repeats=3 if slow else 20, clock=time.process_time)
    return {
        "microseconds": [1e6 * s / LAYERS for s in added(seconds, name)],
        "ratio": ratios(added(seconds, name), added(seconds, "hooks")),
    }


def registration_cost(name):
    """In clones of the same tensor, which is the yardstick that both processes share."""
    if name == "nemo":
        from nemo.core.classes.mixins import AccessMixin
    else:
        from accessmix import AccessMixin

    class Layer(nn.Module, AccessMixin):
        pass

    layer, x, calls = Layer(), torch.randn(8, 64), 500

    def register():
        AccessMixin.set_access_enabled(True)
        seconds = timeit.timeit(lambda: layer.register_accessible_tensor("x", x), number=calls)
        torch.testing.assert_close(AccessMixin.get_module_registry(layer), {"": {"x": [x] * calls}})
        layer.reset_registry()
        return seconds

    pairs = [(register(), timeit.timeit(x.clone, number=calls)) for _ in range(32)][1:]
    return {"microseconds": [1e6 * s / calls for s, _ in pairs], "ratio": [s / c for s, c in pairs]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    work, name = sys.argv[1:]
    result = {"capture": capture_cost, "register": registration_cost}[work](name)
    is_peer = not name.startswith(("accessmix", "hooks"))
    package = "nemo-toolkit" if name == "nemo" else name
    print(json.dumps({**result, "version": version(package) if is_peer else None}))
