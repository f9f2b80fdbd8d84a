"""An app in the usual layout of Lightning and Hydra, whose Python knows nothing of accessmix.

It gains a loss, a monitor or a dump from its configs alone. Copy this folder anywhere.

python train.py
python train.py experiment=deep_supervision
python train.py --multirun experiment=baseline,deep_supervision,watched
"""

import hydra
import lightning as L
from hydra.utils import instantiate


@hydra.main(config_path="configs", config_name="train", version_base="1.3")
def main(cfg):
    L.seed_everything(cfg.seed, verbose=False)
    datamodule, model = instantiate(cfg.data), instantiate(cfg.model)
    callbacks = [instantiate(each) for each in cfg.callbacks.values()]
    trainer = instantiate(cfg.trainer, callbacks=callbacks, logger=instantiate(cfg.logger))
    trainer.fit(model, datamodule)
    (scores,) = trainer.test(model, datamodule, ckpt_path="best", verbose=False)
    print(*(f"{name} {value:.3f}" for name, value in scores.items()))


if __name__ == "__main__":
    main()
