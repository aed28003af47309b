"""Carries out what the core decides: sockets, time and threads."""
