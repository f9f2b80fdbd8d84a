"""`AccessMixin`, and the flag, the config and the registry that its layers share."""

from accessmix.mixin.layer import AccessMixin

__all__ = ["AccessMixin"]
