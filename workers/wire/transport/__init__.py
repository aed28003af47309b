"""Sockets: opening them, authenticating the other end, and serving many on one thread."""
