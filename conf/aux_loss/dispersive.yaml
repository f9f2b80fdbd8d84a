defaults:
  - term/dispersive@dispersive
