"""A run that is saved and resumed equals an unbroken one, whatever saves it."""

import copy
import io
import pickletools
import zipfile

import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import WeightAveraging
from safetensors.torch import load_file
from support import tiny_llm
from support.fronts import Front, eager_fronts
from support.helpers import WIDTH, Net, batch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close

import accessmix as am
from accessmix.integrations.lightning import add_aux_losses as add_to_lightning
from accessmix.integrations.transformers import add_aux_losses

pytestmark = pytest.mark.filterwarnings("ignore:.*single process")


def terms(first="blocks.0", second="blocks.1", width=WIDTH):
    hint = {"head": nn.Linear(width, width), "inputs": [{"teacher": second}]}
    return {
        "hint": am.Term(first, am.losses.Hint(), schedule={"warmup": 5}, **hint),
        "share": am.Term(second, am.losses.L2(), gradient_share=0.3),
        "set": am.Term([first, second], am.losses.L1(), 0.01),
    }


def make(kind, seed):
    torch.manual_seed(seed)
    return Front(kind, Net(), terms(), teacher=am.Teacher(ema=0.5))


def train(front, steps):
    optimizer = torch.optim.SGD(front.module.parameters(), lr=0.1)
    for step in steps:
        out, losses = front(batch(step))
        losses.combine(out.square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(front.module.parameters())


def through_torch_save(old, new, folder):
    torch.save(old.module.state_dict(), folder / "state.pt")
    new.module.load_state_dict(torch.load(folder / "state.pt"))


def through_a_pickle(old, new, folder):
    torch.save((old.module, old.aux), folder / "all.pt")
    new.module, new.aux = torch.load(folder / "all.pt", weights_only=False)
    new.model = new.module


def through_a_copy(old, new, _):
    new.module, new.aux = copy.deepcopy((old.module, old.aux))
    new.model = new.module


def through_dcp(old, new, folder):
    dcp.save(get_model_state_dict(torch.compile(old.module)), checkpoint_id=folder)
    compiled = torch.compile(new.module)
    state = get_model_state_dict(compiled)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(compiled, state)


def through_dcp_in_place(old, new, folder):
    dcp.save(old.module.state_dict(), checkpoint_id=folder)
    dcp.load(new.module.state_dict(), checkpoint_id=folder)


def through_accelerate(old, new, folder):
    for front, action in ((old, Accelerator.save_state), (new, Accelerator.load_state)):
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = Accelerator(cpu=True)
        accelerator.prepare(front.module)
        action(accelerator, folder)


@eager_fronts
@pytest.mark.parametrize("weight", [0.1, (0.2, 0.7)])
@pytest.mark.parametrize(
    "move",
    [
        *(through_torch_save, through_a_pickle, through_a_copy),
        *(through_dcp, through_dcp_in_place, through_accelerate),
    ],
)
def test_a_loop_of_ones_own(kind, weight, move, tmp_path):
    old, new = make(kind, 0), make(kind, 1)
    old.aux.set_weight("set", weight)
    train(old, range(3))
    move(old, new, tmp_path)
    assert_close(train(new, range(3, 6)), train(old, range(3, 6)))
    assert (new.aux.step, new.aux.terms.set.weight) == (6, weight)


@eager_fronts
def test_a_pickle_names_no_module_but_one(kind):
    front, file = make(kind, 0), io.BytesIO()
    train(front, range(1))
    am.WithCaptures(nn.Sequential(nn.Tanh()), "0").export((torch.ones(1),))
    torch.save((front.module, front.aux, am.WithCaptures(Net(), "embed")), file)
    archive = zipfile.ZipFile(file)
    data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    named = {text for code, text, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert {each for each in named if each.startswith("accessmix")} == {"accessmix.pickling new"}


def test_the_keys_are_fixed_and_come_all_or_none():
    front = make("attach", 0)
    net, keys = front.module, list(front.module.state_dict())
    front.aux.set_weight("set", 0.5)
    train(front, range(2))
    assert list(net.state_dict()) == keys
    with pytest.raises(RuntimeError, match=r"Missing key.*step/count"):
        net.load_state_dict({k: v for k, v in net.state_dict().items() if "step/" not in k})
    train(front, range(1))
    plain = Net()
    net.load_state_dict(plain.state_dict())
    front(batch())
    assert_close(front.aux.teacher.state_dict(), plain.state_dict())
    front.aux.remove()
    assert list(net.state_dict()) == list(plain.state_dict())


def test_terms_without_state_add_no_key_and_their_own_state_has_a_weight():
    net = Net()
    auxes = [am.attach(each, {"l2": am.Term("embed", am.losses.L2())}) for each in (Net(), net)]
    auxes[0].set_weight("l2", 0.3)
    auxes[1].load_state_dict(auxes[0].state_dict())
    assert (auxes[1].terms.l2.weight, list(net.state_dict())) == (0.3, list(Net().state_dict()))


def test_a_plain_checkpoint_after_the_terms_own_keeps_their_average():
    old, new = make("attach", 0), make("attach", 1)
    train(old, range(3))
    new.aux.load_state_dict(old.aux.state_dict())
    old.aux.remove()
    new.module.load_state_dict(old.module.state_dict())
    new(batch())
    assert_close(new.aux.teacher.state_dict(), old.aux.teacher.state_dict())


def llama_terms():
    return terms("model.layers.0", "model.layers.1", tiny_llm.WIDTH)


def test_save_pretrained_writes_the_plain_model(tmp_path):
    model, keys = tiny_llm.llama(), set(tiny_llm.llama().state_dict())
    am.attach(model, llama_terms(), am.Teacher(ema=0.5))
    model.save_pretrained(tmp_path / "own")
    copy.deepcopy(model).save_pretrained(tmp_path / "copy")
    model.save_pretrained(tmp_path / "given", state_dict=model.state_dict())
    for folder in ("own", "copy", "given"):
        assert set(load_file(tmp_path / folder / "model.safetensors")) == keys
    assert set(model.state_dict()) > keys


def test_diffusers_save_pretrained_writes_the_plain_model(tmp_path):
    from diffusers import DiTTransformer2DModel

    sizes = {"num_attention_heads": 1, "attention_head_dim": 8, "num_layers": 1, "sample_size": 4}
    model = DiTTransformer2DModel(**sizes)
    keys = set(model.state_dict())
    am.attach(model, {"t": am.Term("transformer_blocks.0", am.losses.L2(), head=nn.Linear(8, 2))})
    model.save_pretrained(tmp_path)
    assert set(load_file(tmp_path / "diffusion_pytorch_model.safetensors")) == keys


def test_a_trainer(tmp_path):
    def run(seed, resume=None):
        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.1}
        options = tiny_llm.ONE_PLAIN_STEP | options | {"gradient_accumulation_steps": 2}
        options["train_sampling_strategy"] = "sequential"
        arguments = hf.TrainingArguments(tmp_path / str(seed), **options)
        trainer = hf.Trainer(
            tiny_llm.llama(seed=seed), arguments, tiny_llm.collate, tiny_llm.dataset()
        )
        torch.manual_seed(seed)
        aux = add_aux_losses(trainer, llama_terms(), am.Teacher(ema=0.5))
        if resume is None:
            aux.set_weight("set", 0.2)
        trainer.train(resume_from_checkpoint=resume)
        return trainer, aux

    trainer, aux = run(0)
    resumed, _ = run(1, str(tmp_path / "0/checkpoint-2"))
    assert_close(resumed.model.state_dict(), trainer.model.state_dict())
    trainer.save_model(tmp_path / "final")
    loaded = hf.LlamaForCausalLM.from_pretrained(tmp_path / "final")
    again = am.attach(loaded, llama_terms(), am.Teacher(ema=0.5))
    again.load(tmp_path / "final")
    assert_close(again.state_dict(), aux.state_dict())


class Task(L.LightningModule):
    def __init__(self, attaches):
        super().__init__()
        self.net = Net()
        self.aux = am.attach(self.net, terms(), am.Teacher(ema=0.5)) if attaches else None

    def training_step(self, x):
        if self.aux is None:
            return self.net(x).square().mean()
        with self.aux.collect() as losses:
            main = self.net(x).square().mean()
        return losses.combine(main)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(tmp_path, seed, epochs, attaches, callbacks=(), resume=None):
    torch.manual_seed(seed)
    task = Task(attaches)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        default_root_dir=tmp_path,
        callbacks=[*callbacks],
        **quiet,
    )
    if not attaches:
        add_to_lightning(trainer, task.net, terms(), am.Teacher(ema=0.5))
    trainer.fit(task, torch.utils.data.DataLoader([batch(0), batch(1)], None), ckpt_path=resume)
    return trainer, task


@pytest.mark.parametrize("attaches", [False, True], ids=["add_aux_losses", "attach"])
@pytest.mark.parametrize("averages", [False, True], ids=["plain", "WeightAveraging"])
def test_lightning(attaches, averages, tmp_path):
    class SavesAfterOneEpoch(L.Callback):
        def on_train_epoch_end(self, trainer, _):
            if trainer.current_epoch == 0:
                trainer.save_checkpoint(tmp_path / "one.ckpt")

    def callbacks():
        return [WeightAveraging(use_buffers=False)] * averages

    _, unbroken = fit(tmp_path, 0, 3, attaches, [*callbacks(), SavesAfterOneEpoch()])
    _, resumed = fit(tmp_path, 1, 3, attaches, callbacks(), tmp_path / "one.ckpt")
    assert_close(resumed.state_dict(), unbroken.state_dict())


def test_lightnings_checkpoint_of_weights_alone_has_the_heads(tmp_path):
    trainer, task = fit(tmp_path, 0, 1, attaches=False)
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    loaded = Task.load_from_checkpoint(tmp_path / "weights.ckpt", attaches=True)
    assert_close(loaded.state_dict(), task.state_dict())
