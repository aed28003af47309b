"""The library in the simulated cluster. Each seed picks a cluster, a program and its faults.

`program` schedules, cancels, fails, resizes, saves, and runs gangs, epochs and loops of steps.
After each decision of the core, and whenever a closure begins, reads or writes, `referee` checks:

- a closure settles once, for a reason, and only when no reachable attempt of it is running;
- an error starts a cancel-all, is reported, and leaves the coordinator ready for new work;
- a write is applied once, and never after its closure has settled or its generation is fenced;
- a retry gets the same replies and records, and an epoch reads each record once;
- a gang settles together, and is retried only when all its members have stopped;
- nothing writes while a checkpoint is captured, and a restore undoes exactly the later writes;
- a step is whole or absent, and has the records and the bits that a serial loop would give it.

When the faults stop, the program must end, fresh work must succeed, and no process may be left.

`replicas` trains replicated objects through kills, outages, cuts and drifting replicas. No two
attempts give the same gradient, so after each step every current replica must hold exactly the
attempts that the loop has yielded. The last copy must not be given up while it lives and no
checkpoint is ready, and a stall must give a warning.

    python -m tests.simulation.soak --replicas --seeds 1000 --kills 20
    python -m tests.simulation.soak --replay 5123
    pytest tests/simulation -k fails_without

The last takes out one safeguard at a time, and requires the referee to see the damage. A seed names
the same run only for the same version of the code.
"""
