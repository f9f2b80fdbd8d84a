defaults:
  - term/medusa@medusa
