defaults:
  - term/early_exit@early_exit
