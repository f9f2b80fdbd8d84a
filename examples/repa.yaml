# The term and the teacher of repa.py.
teacher:
  model: {_target_: transformers.AutoModel.from_pretrained, _args_: [facebook/dinov2-small]}
  inputs: [clean]
aux_loss:
  repa:
    sites: transformer_blocks.1
    head:
      - {_target_: torch.nn.Linear, in_features: 64, out_features: 256}
      - {_target_: torch.nn.SiLU}
      - {_target_: torch.nn.Linear, in_features: 256, out_features: 384}  # The teacher's width.
    loss: {_target_: accessmix.losses.Cosine}
    inputs:
      - teacher: layernorm
        fn: {_target_: torch.narrow, _partial_: true, dim: 1, start: 1, length: 16}  # Skip the class token.
    weight: 0.5
    schedule: {warmup: 5}
