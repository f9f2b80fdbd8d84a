"""The tests spell a trainer's options as the newest libraries do. This serves the oldest too."""

import functools
import importlib.metadata
import os
from collections.abc import Mapping

import pytest
import torch
from packaging.version import Version
from torch.utils.data import SequentialSampler
from transformers import Trainer, TrainingArguments

OLD_TRANSFORMERS = "activation_checkpointing" not in TrainingArguments.__dataclass_fields__


def is_before(package, version):
    return Version(importlib.metadata.version(package)) < Version(version)


def skip_before(package, version, reason):
    if is_before(package, version):
        pytest.skip(f"Before {package} {version}, {reason}")


def _taking_new_names(initialise):
    @functools.wraps(initialise)
    def with_old_names(self, *args, train_sampling_strategy="random", **options):
        options = {k.replace("activation_check", "gradient_check"): v for k, v in options.items()}
        if not hasattr(self, "num_generations"):  # TRL's online trainers work only with the other.
            options.setdefault("gradient_checkpointing_kwargs", {"use_reentrant": False})
        if options.get("fsdp") is True:
            # Accelerate's launcher sets the version, and its loading on one rank takes a GPU.
            os.environ["FSDP_VERSION"] = "2"
            on_each_rank = {"sync_module_states": "false", "cpu_ram_efficient_loading": "false"}
            config = {**options["fsdp_config"], **on_each_rank}
            options |= {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
        initialise(self, *args, **options)
        self.train_sampling_strategy = train_sampling_strategy

    return with_old_names


def _new_arguments(cls, *_, **__):
    if not hasattr(cls.__init__, "__wrapped__"):  # Each dataclass has an `__init__` of its own.
        cls.__init__ = _taking_new_names(cls.__init__)
    return object.__new__(cls)


def _sampler(self, *args, original=Trainer._get_train_sampler):
    is_sequential = self.args.train_sampling_strategy == "sequential"
    return SequentialSampler(self.train_dataset) if is_sequential else original(self, *args)


def _count_labels(self, batches, device, original=Trainer._get_num_items_in_batch):
    """The first label of a causal model is never predicted, so the references don't count it."""
    if not self.model.config.is_encoder_decoder:
        has_labels = [isinstance(batch, Mapping) and "labels" in batch for batch in batches]
        batches = (
            [{"labels": batch["labels"][:, 1:]} for batch in batches]
            if all(has_labels)
            else batches
        )
    return original(self, batches, device)


if OLD_TRANSFORMERS:
    # On several ranks, it loads the optimiser to "cpu:0", a device that `torch.load` doesn't know.
    torch.serialization.register_package(
        11, lambda _: None, lambda storage, to: storage if to == "cpu:0" else None
    )
    Trainer._get_num_items_in_batch = _count_labels
    TrainingArguments.__new__, Trainer._get_train_sampler = _new_arguments, _sampler
