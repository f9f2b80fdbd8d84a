# am.dump(model, **cfg.dump), or DumpCallback(**cfg.dump).
folder: ${hydra:runtime.output_dir}/activations
sites: "blocks.*"
dtype: null  # Such as bfloat16. Only floating-point tensors are cast.
metadata: null
append: false
