"""Checks that a job resumes from every state in which a crash could have left its directory.

No job is killed. A run is recorded once, and the job is then started from each state of the record.

The words used in this package:

- A *state* is all that the directory holds at one moment.
- A *change* is one system call that leads from a state to another.
- A *writer* is who makes changes: a rank's main thread, or the rest of its threads and children.
- A *crash point* is a moment after a change, or in the middle of a write, with its state.
- A *resume* is a run that starts from the state of a crash point.
- A run's *work* says how much of the job it did. A resume with all of the work has *started over*.
"""
