"""The check of memory that is used too early.

Each access to memory belongs to a stream, and has a time on that stream's clock. Two accesses *race* if they share a
byte, one of them writes, and no wait puts the earlier before the later. So a verdict never depends on timing.

    emulated.py       on emulated chips. The clocks are kept in C, from the waits that torch_npu really issues.
    pending.py        on any other backend, where each group counts as a stream
    dispatch_mode.py  sees the operators for `pending`
    operands.py       what an operator reads and writes
    loans.py          notices a call's tensor that loses its memory
    reporting.py      writes a race to the gang's ledger. The program goes on, so it has no error to catch.
    rules/            byte ranges, the history of accesses, the wording, and the verdict

The seams are `emulated.install`, `collectives.hooks`, and `rules/verdict.py` in the supervisor.
"""
