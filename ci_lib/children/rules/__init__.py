"""What the ledger means. These functions touch no clock, file or process."""
