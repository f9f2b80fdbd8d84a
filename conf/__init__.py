"""Hydra config groups. Installed as `pkg://accessmix.conf`."""
