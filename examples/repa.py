"""REPA in a diffusers training loop. The five lines that add it end with `# REPA`.

An early block of a small diffusion transformer learns to match DINOv2's features of the clean
image. The heads and the schedule are in the model's state, so Accelerate saves and resumes them.

python examples/repa.py --steps 20
python examples/repa.py --steps 40 --resume
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, DiTTransformer2DModel
from omegaconf import OmegaConf
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import accessmix as am

BATCH_SIZE, ACCUMULATION = 16, 2
CONFIG = Path(__file__).with_suffix(".yaml")


def digits():
    """A whole number of steps' worth of images, of 8 by 8 pixels from -1 to 1."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:1792, None] / 8 - 1
    return TensorDataset(images, torch.tensor(data.target[:1792]))


def for_dinov2(images):
    """At 56 pixels, DINOv2 has the 4 by 4 patches that the model has."""
    return F.interpolate(images, size=56, mode="bilinear").expand(-1, 3, -1, -1)


def new_model():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 4}
    return DiTTransformer2DModel(in_channels=1, sample_size=8, num_embeds_ada_norm=10, **sizes)


def main(steps, folder, resume=False, config=CONFIG):
    accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION)
    set_seed(0)
    model, scheduler = new_model(), DDPMScheduler()
    cfg = OmegaConf.load(config)  # REPA
    aux = am.attach(model, cfg.aux_loss, cfg.teacher)  # REPA
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    # Without a generator of its own, a loader draws from the noise's as it starts or resumes.
    loader = DataLoader(digits(), BATCH_SIZE, generator=torch.Generator())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    set_seed(0, device_specific=True)
    step, progress = 0, Path(folder, "step.txt")
    if resume:
        accelerator.load_state(folder)
        step = int(progress.read_text())
    while step < steps:
        for images, classes in accelerator.skip_first_batches(
            loader, step * ACCUMULATION % len(loader)
        ):
            with accelerator.accumulate(model):
                noise, times = torch.randn_like(images), torch.randint_like(classes, 1000)
                noisy = scheduler.add_noise(images, noise, times)
                with aux.collect(clean=for_dinov2(images)) as losses:  # REPA
                    loss = F.mse_loss(model(noisy, times, classes).sample, noise)
                accelerator.backward(losses.combine(loss))  # REPA
                optimizer.step()
                optimizer.zero_grad()
            step += accelerator.sync_gradients
            if accelerator.sync_gradients and (step == 1 or step % 10 == 0):
                accelerator.print(f"step {step}: loss {loss:.3f}")
                accelerator.print(f"  repa {losses.parts['repa']:.3f}")  # REPA
            if step == steps:
                break
    accelerator.save_state(folder)
    if accelerator.is_main_process:
        progress.write_text(str(step))
    return accelerator.unwrap_model(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--folder", default="outputs/repa")
    parser.add_argument("--resume", action="store_true")
    main(**vars(parser.parse_args()))
