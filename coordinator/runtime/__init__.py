"""Carries out what the core decides. Only this package has the lock and the current manager."""
