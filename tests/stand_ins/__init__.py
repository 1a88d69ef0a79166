"""Devices without a card: a vendor's real build of torch, over a driver that checks and logs its calls."""
