"""What users call. `session` has each behaviour; `blocking` and `awaiting` are its two faces."""
