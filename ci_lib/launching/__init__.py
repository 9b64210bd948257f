"""`kit.launch`: ranks that a test starts itself.

The ranks are ordinary Python children of the test process. So they start warm, their collectives are checked and
their stacks are shown, as for any other child. They join their group as marked ranks do, and the supervisor's own
rules say when to stop waiting for them and which of them is to blame.

In the test process, `launcher` finds `resources` for the ranks, starts them as `processes`, and judges them.
Each runs `program/launched_rank.py`. Its first imports end in `modules`, which imports the function's module as
the test process has done, so that a snapshot can hold that module. Then `rank` runs the function. `transfer` carries
the arguments and the results.
"""
