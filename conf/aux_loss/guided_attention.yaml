defaults:
  - term/guided_attention@guided_attention
