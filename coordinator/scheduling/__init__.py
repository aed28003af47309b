"""Turning calls into closures, queueing them, and getting their outcomes, for both APIs."""
