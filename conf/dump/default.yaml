# am.dump(model, **cfg.dump)
folder: ${hydra:runtime.output_dir}/activations
sites: "blocks.*"
append: false
