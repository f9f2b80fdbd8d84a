defaults:
  - term/mtp@mtp
