"""A job on several nodes. Node 0's supervisor decides, and each other node's runs an agent that does as it says."""
