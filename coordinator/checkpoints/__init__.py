"""Checkpoints: what is stored, where, and how it survives kills, damage and full disks."""
