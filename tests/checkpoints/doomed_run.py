"""A run that saves once and gets SIGKILL at a chosen line of the storage code.

Arguments: the location, its storage options as JSON, the step, and the count of lines to survive.
If the save ends first, the run prints how many lines it took. A count of 0 has the run killed when
it turns to the older checkpoints, which it does only once the new one is whole.
"""

import json
import os
import signal
import sys

from coordinator.checkpoints import lock
from coordinator.checkpoints.folder import Folder
from tests.checkpoints.samples import save

location, options, step, fatal_line = sys.argv[1], *map(json.loads, sys.argv[2:])
lines = 0
STORAGE_CODE = ("directory.py", "disk.py", "bucket.py", "files.py")


def trace(frame, event, arg):
    global lines
    if os.path.basename(frame.f_code.co_filename) not in STORAGE_CODE:
        return None
    is_pruning = fatal_line == 0 and frame.f_back.f_code.co_name == "prune"
    if event == "line" and ((lines := lines + 1) == fatal_line or is_pruning):
        os.kill(os.getpid(), signal.SIGKILL)
    return trace


lock.RENEW_SECONDS, lock.EXPIRE_SECONDS = 0.1, 0.1
folder = Folder(location, keep=1, storage_options=options)
sys.settrace(trace)
save(folder, step)
print(lines)
