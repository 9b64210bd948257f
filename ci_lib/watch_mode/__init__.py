"""`ci-lib test --watch`: runs the tests again whenever a file is saved.

Each *round* is an ordinary job, with a new supervisor and a new root. They are only forked, and not started:

    ci-lib                     `loop` waits for a save (`tree`, `rules`), and runs a round through `executor`
    └─ resident                has imported the supervisor's modules (`resident`)
       ├─ supervisor           of one round
       └─ library parent       has imported pytest and torch, and nothing of the project (`library_parent`)
          └─ root              of that round

So nothing that a round has done is left in the next, and no process that stays has opened a device. All of them
start anew when a file changes that the library parent has loaded (`loaded_files`).

The core knows of this only through `JobSpec.watch`. That puts failures first (`supervisor/rules/failures_first.py`),
and makes test processes log the files that they use (`worker/accesses.py`), which tells a save from a test's output.
"""
