"""What a job's processes tell each other, and how it is written."""
