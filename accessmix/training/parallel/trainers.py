"""What the engine under a trainer does to heads, teachers and losses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.sites.tree import Tree
from accessmix.engines import sharding
from accessmix.engines.module_classes import DDP, ENGINE
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError


class TrainerEngine:
    """The engine that Accelerate runs for a `Trainer`: none, DDP, FSDP or DeepSpeed."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.shards_modules: bool = trainer.is_fsdp_enabled
        """Whether the engine moves the heads as it shards them, and loads sharded checkpoints."""
        self.owns_optimizer: bool = trainer.is_deepspeed_enabled
        """Whether the engine steps copies of the parameters, and saves and loads the model."""

    def shards_teachers(self) -> bool:
        """Whether the teachers will be sharded, which takes them to the device in parts."""
        state = self._trainer.accelerator.state
        return self.shards_modules or (
            self.owns_optimizer and state.deepspeed_plugin.zero_stage == 3
        )

    def may_stop(self, is_inside_call: bool) -> bool:
        """Whether a pass without gradients may be cut short as it begins, or inside its call."""
        return not (is_inside_call and (self.shards_modules or self.owns_optimizer))

    def why_unserved(self) -> str | None:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        parallelism = getattr(accelerator, "parallelism_config", None)
        if trainer.args.n_gpu > 1:
            return "on several GPUs in one process. Start it with torchrun or accelerate launch"
        if trainer.is_deepspeed_enabled and trainer.get_tp_size() > 1:
            return "with DeepSpeed's tensor parallelism. Use ZeRO alone"
        if trainer.is_fsdp_enabled and accelerator.state.fsdp_plugin.fsdp_version != 2:
            return (
                "under the first FSDP. Set the version to 2, in fsdp_config or Accelerate's config"
            )
        if any(getattr(parallelism, f"{kind}_size", 1) > 1 for kind in ("tp", "cp", "sp")):
            return "with tensor, context or sequence parallelism. Use DDP, FSDP2 or ZeRO"
        if {DDP, ENGINE} & Tree(trainer.model_wrapped).special_classes:
            return "that has wrapped its model already. Add the terms before it trains"
        return None

    def refuse_optimizer_without_groups(self) -> None:
        state = self._trainer.accelerator.state
        if self.owns_optimizer and "optimizer" in state.deepspeed_plugin.deepspeed_config:
            raise AccessError(
                "A term has an lr, but the optimiser in DeepSpeed's config has one rate for all. "
                "Leave it out there, and set it in the TrainingArguments."
            )

    def cast(self, modules: Iterable[nn.Module]) -> None:
        """Give heads and teachers the precision to which DeepSpeed casts the model.

        It doesn't know of the teachers, and after `zero.Init` it leaves the heads as they are.
        """
        if not self._trainer.is_deepspeed_enabled:
            return
        config = self._trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        if not (config.is_true("bf16.enabled") or config.is_true("fp16.enabled")):
            return
        dtype = torch.bfloat16 if config.is_true("bf16.enabled") else torch.float16
        for parameter in [each for module in modules for each in module.parameters()]:
            if parameter.dtype == torch.float32 and not sharding.is_empty(parameter):
                parameter.data = parameter.data.to(dtype)

    def prepare_early_pass(self, model: nn.Module, batch: dict[str, Any]) -> None:
        """Make `model` and `batch` fit each other before the engine has taken the model over."""
        if self.shards_modules or self.owns_optimizer:
            model.to(self._trainer.args.device)
        if self._trainer.is_deepspeed_enabled:  # The batch is in its precision already.
            dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
            for key, value in batch.items():
                if isinstance(value, Tensor) and value.is_floating_point():
                    batch[key] = value.to(dtype)

    def divisor_in_backward(self, options: Mapping[str, Any]) -> int:
        """What `accelerator.backward(loss, **options)` still divides the loss by.

        `Trainer` tells DeepSpeed not to divide, but a subclass's `training_step` may not.
        """
        if self._trainer.is_deepspeed_enabled and options.get("scale_wrt_gas", True):
            return int(self._trainer.model_wrapped.gradient_accumulation_steps())
        return 1


class LightningEngine:
    """The strategy of one of Lightning's trainers."""

    def __init__(self, trainer: Any) -> None:
        self._strategy = trainer.strategy
        names = [base.__name__ for base in type(self._strategy).__mro__]
        self.shards_modules = "ModelParallelStrategy" in names

    def check(self, strategies: ModuleType) -> None:
        strategy = self._strategy
        is_known = isinstance(strategy, (strategies.SingleDeviceStrategy, strategies.DDPStrategy))
        if not (is_known or self.shards_modules) or isinstance(
            strategy, strategies.DeepSpeedStrategy
        ):
            raise AccessError(
                "Terms work on one device, under DDP and under ModelParallelStrategy, but not "
                f"under {type(strategy).__name__}. Use one of those."
            )

    def take_over(self, model: nn.Module, terms: nn.Module, step: Any) -> None:
        """Shard the heads if `configure_model` has sharded the model, and find a step's ranks."""
        if not self.shards_modules:
            return
        from torch.distributed.fsdp import fully_shard

        step.replicas = self._strategy.device_mesh["data_parallel"].get_group()
        sharded = [each for each in model.modules() if sharding.is_sharded(each)]
        layout = next(filter(None, map(torch_private.fsdp_layout, sharded)), None)
        if layout and any(p.requires_grad and not is_on_mesh(p) for p in terms.parameters()):
            fully_shard(terms, mesh=layout[0], offload_policy=layout[1])
