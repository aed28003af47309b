"""Turning values, functions and exceptions into payloads, and back."""
