# A model of transformers, by its name or its folder.
model:
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: ???
inputs: null  # Keys of the batch, if it isn't called as the student is.
