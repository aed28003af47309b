"""What users call. `blocking` and `awaiting` are two thin faces over the same coroutines."""
