"""Turning a coordinator's loops of steps towards the --checkpoints of `coordinator run`."""

import os
from typing import Any

from coordinator.api.session import Session
from coordinator.api.signals import CaughtSignals
from coordinator.checkpoints.folder import Folder
from coordinator.checkpoints.handle import Checkpoints, folder_of, redirect
from coordinator.launch import Launch
from coordinator.launch.places import Places


def saving_under(
    launch: Launch, session: Session, checkpoints: object, save_on: object
) -> tuple[object, object]:
    """What a loop's `checkpoints` and `save_on` become."""
    if launch.places is not None:
        checkpoints = _checkpoints_at(launch.places, session, checkpoints)
    if checkpoints is None:
        return None, save_on
    return checkpoints, CaughtSignals(save_on).numbers.union(launch.signals())


def _checkpoints_at(places: Places, session: Session, given: object) -> Checkpoints[Any]:
    """The script's own handle goes there too, so that `save` and `restore` agree with the loop."""
    own = None if given is None else folder_of(given, session.checkpointer)
    key = own.location if own else ""
    if (folder := session.launched_folders.get(key)) is None:
        name = os.path.relpath(key) if os.path.isabs(key) else key
        if not name and name in places.taken:
            raise ValueError(
                "this is the script's second coordinator to train, and a restart could not tell "
                "whose checkpoint to resume. Give each run's loop `checkpoints=c.checkpoints(...)` "
                "with a folder of its own, or `checkpoints=False`."
            )
        folder = session.adopt_folder(Folder(places.take(name)))
        session.launched_folders |= {key: folder, folder.location: folder}

        def note_end() -> None:
            if not session.runtime.has_script_failed:
                places.note_ended(name)

        session.on_close.callback(note_end)
    if own is None:
        return Checkpoints(session.waits, session.packer, session.checkpointer, folder)
    assert isinstance(given, Checkpoints)
    redirect(given, folder.keeping(own.keep))
    return given
