"""From what the processes of a test have done to its verdict. It touches no clock, file or process."""
