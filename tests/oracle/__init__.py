"""Drawn training jobs, each compared with a plain PyTorch loop and with a calm run.

A seed draws a module, an optimizer, hooks, a loader, and changes that blocks and `model.call` make.

1. A calm run notes each block's batches and random state, and must use every record once an epoch.
2. A plain loop trains on those notes, and must end with the same bits. Jobs that add in another
   order run in float64, and must match to 1e-7.
3. A run with drawn faults, stops and resumes must match the calm run bit for bit.

    python -m tests.oracle.soak --first 123 --draws 1 --real

Workers are simulated unless you pass `--real`.
"""
