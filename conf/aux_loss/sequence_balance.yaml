defaults:
  - term/sequence_balance@sequence_balance
