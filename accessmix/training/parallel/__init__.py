"""What terms need under DDP, FSDP, tensor parallelism and ZeRO."""
