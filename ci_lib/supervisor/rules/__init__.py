"""What the supervisor decides. These functions touch no clock, file or process."""
