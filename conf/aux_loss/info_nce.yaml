defaults:
  - term/info_nce@info_nce
