"""Elastic, fault-tolerant, data-parallel training. PyTorch scripts import `lockstep.torch`."""

from lockstep.client import Client, ServiceError

__all__ = ["Client", "ServiceError"]
