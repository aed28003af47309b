"""A hosted PyTorch module. What is here is common to its `server/` and each `worker/`."""
