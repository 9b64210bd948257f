"""The changes to CPython and torch that make each watched process write to the ledger."""
