"""Train a model with the auxiliary losses that a config declares.

python examples/train.py experiment=deep_supervision
python examples/train.py experiment=registry access=disabled
python examples/train.py capture=default capture.sites=blocks.3 edit=zero edit.sites=blocks.2
python examples/train.py --multirun experiment=baseline,deep_supervision seed=0,1,2
"""

import json
import logging
import re
import sys
import warnings
from pathlib import Path

import hydra
import lightning as L
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, default_collate
from tqdm import tqdm

import accessmix as am
from accessmix.integrations.lightning import MonitorCallback

OFF = {"enabled": False}


class Task(L.LightningModule):
    def __init__(self, model, cfg):
        super().__init__()
        self.model = model  # A WithAuxLosses: it owns the heads, so `parameters()` has them.
        self.cfg = cfg
        self.registered = 0

    def training_step(self, batch):
        am.configure(self.cfg.access)
        out, aux = self.model(batch["x"], aux_inputs=batch)
        main = self.model.net.loss(out, batch)
        loss = aux.combine(main)

        registry = am.AccessMixin.get_module_registry(self.model.net)
        am.AccessMixin.reset_registry(self.model.net)  # This turns the flag off, too.
        tensors = [t for names in registry.values() for calls in names.values() for t in calls]
        self.registered = len(tensors)
        for tensor in tensors:
            loss = loss + self.cfg.registry_penalty * tensor.square().mean().to(loss.device)

        self.log("loss", main)
        self.log_dict({f"aux/{name}": part for name, part in aux.parts.items()})
        return loss

    def evaluate(self, name, batch):
        score, weight = self.model.net.score(self.model.net(batch["x"]), batch)
        self.log(name, score, batch_size=weight, sync_dist=True)

    def validation_step(self, batch):
        self.evaluate("validation", batch)

    def test_step(self, batch):
        self.evaluate("test", batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.cfg.lr)


class Progress(L.Callback):
    """One bar for the whole run, where Lightning draws several for each epoch."""

    def __init__(self, name):
        self.name = name

    def on_train_start(self, trainer, task):
        epochs = {"initial": trainer.current_epoch, "total": trainer.max_epochs, "unit": "epoch"}
        self.bar = tqdm(desc=self.name, disable=not trainer.is_global_zero, **epochs)

    def on_train_epoch_end(self, *_):
        self.bar.update()

    def on_train_end(self, *_):
        self.bar.close()


def fit(name, model, cfg, sets, folder, ckpt_path=None):
    task = Task(model, cfg)
    watch = MonitorCallback(module="model.net", **(cfg.monitor or OFF))
    progress = Progress(name) if cfg.trainer.enable_progress_bar else None
    callbacks = [callback for callback in (watch, progress) if callback is not None]
    logger = CSVLogger(folder, name="", version="")
    options = {**cfg.trainer, "enable_progress_bar": False}
    trainer = L.Trainer(**options, logger=logger, callbacks=callbacks)
    train = DataLoader(sets[0], cfg.batch_size, shuffle=True, drop_last=True)
    trainer.fit(task, train, DataLoader(sets[1], 256), ckpt_path=ckpt_path)
    if watch.monitor is not None and trainer.is_global_zero:
        print(watch.monitor.summary())
    return trainer, task


@hydra.main(config_path="../conf", config_name="config", version_base="1.3")
def main(cfg):
    warnings.filterwarnings(
        "ignore", ".*(not have many workers|exists and is not empty|LeafSpec).*"
    )
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    name = cfg.name or HydraConfig.get().runtime.choices.get("experiment") or "default"
    folder = Path(HydraConfig.get().runtime.output_dir)
    sets = instantiate(cfg.data)
    L.seed_everything(cfg.seed, verbose=False)
    net = instantiate(cfg.model)
    net.blocks.checkpointing = cfg.checkpointing

    # The scopes are made now, so that a mistake in their configs shows before the training.
    editing = am.edit(net, **(cfg.edit or OFF))
    captured = am.capture(net, **(cfg.capture or OFF))
    dumping = am.dump(net, **(cfg.dump or {**OFF, "folder": None}))

    teacher = instantiate(cfg.teacher) if "_target_" in (cfg.teacher or {}) else cfg.teacher
    if isinstance(teacher, torch.nn.Module):
        lessons = instantiate(cfg.teacher_data) or sets
        fit("teacher", am.WithAuxLosses(teacher, None), cfg, lessons, folder / "teacher")

    model = am.WithAuxLosses(net, cfg.aux_loss, teacher=teacher)
    first = default_collate([sets[0][0], sets[0][1]])
    model.materialize(first["x"], aux_inputs=first)
    if cfg.compile:
        model.compile(backend="inductor" if cfg.compile is True else cfg.compile, fullgraph=True)

    L.seed_everything(cfg.seed, verbose=False)  # The same batches, with heads or without.
    trainer, task = fit(name, model, cfg, sets, folder, cfg.ckpt_path)
    with editing, captured, dumping:
        score = trainer.test(task, DataLoader(sets[2], 256), verbose=False)[0]["test"]
    if trainer.is_global_zero:
        result = {"name": name, "seed": cfg.seed, "metric": net.score_name, "test": score}
        if hasattr(net, "expert_load"):
            result["expert_load"] = net.expert_load(sets[2][:]["x"]).tolist()
        (folder / "result.json").write_text(json.dumps(result))
        if captured:
            print(captured)
        if cfg.registry_penalty:
            print(f"The registry held {task.registered} tensors a step.")
        print(f"{name}, seed {cfg.seed}: test {net.score_name} {score:.3f}")


if __name__ == "__main__":
    # On the command line Hydra takes only a name for a group; the empty list means none.
    groups = r"^(access|aux_loss|teacher|monitor|capture|edit|dump|experiment)=null$"
    sys.argv[1:] = [re.sub(groups, r"\1=[]", argument) for argument in sys.argv[1:]]
    main()
