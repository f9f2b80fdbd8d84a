"""Trains a small EncDecCTCModel with InterCTC, on the stock mixin or on ours, and prints JSON."""

import json
import sys

import torch

import accessmix as am

LABELS = list("abcd ")
ASR = "nemo.collections.asr.modules"
CONFIG = {
    "preprocessor": {"_target_": f"{ASR}.AudioToMelSpectrogramPreprocessor", "features": 16},
    "encoder": {"_target_": f"{ASR}.ConformerEncoder", "feat_in": 16, "n_layers": 3, "d_model": 16},
    "decoder": {
        "_target_": f"{ASR}.ConvASRDecoder",
        "feat_in": 16,
        "num_classes": len(LABELS),
        "vocabulary": LABELS,
    },
    "interctc": {"loss_weights": [0.2, 0.1], "apply_at_layers": [0, 1]},
}


def main(mixin):
    if mixin == "accessmix":
        am.integrations.nemo.install()
    import lightning as L
    from nemo.collections.asr.models import EncDecCTCModel
    from nemo.core.classes.mixins import AccessMixin
    from omegaconf import DictConfig

    losses = []

    class Record(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            parts = {k: v.item() for k, v in trainer.callback_metrics.items() if "ctc_loss" in k}
            losses.append({"loss": outputs["loss"].item(), **parts})

    torch.manual_seed(0)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_steps=10, accelerator="cpu", callbacks=[Record()], **options)
    model = EncDecCTCModel(DictConfig(CONFIG), trainer=trainer)
    model.setup_optimization(DictConfig({"name": "adam", "lr": 3e-3}))
    model.setup_optimization = lambda *_, **__: None
    audio, lengths = torch.randn(2, 8000), torch.tensor([8000, 6000])
    batch = (audio, lengths, torch.tensor([[0, 1, 2], [3, 1, 0]]), torch.tensor([3, 2]))
    trainer.fit(model, torch.utils.data.DataLoader([batch] * 10, batch_size=None))

    model.eval()
    result = {"mixin": AccessMixin.__module__, "losses": losses}
    if mixin == "accessmix":
        with am.capture(model, "**/interctc/*") as run:
            model(input_signal=audio, input_signal_length=lengths)
        result["captured"] = {site: tensor.tolist() for site, tensor in run.items()}
    else:
        AccessMixin.set_access_enabled(True, guid=model.model_guid)
        model(input_signal=audio, input_signal_length=lengths)
        registry = AccessMixin.get_module_registry(model)
        result["registered"] = {
            f"{path}/{name}": calls[0].tolist()
            for path, names in registry.items()
            for name, calls in names.items()
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
