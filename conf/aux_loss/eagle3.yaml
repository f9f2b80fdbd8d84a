defaults:
  - term/eagle3@eagle3
