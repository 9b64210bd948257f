"""What we patch in the standard library and in torch, in every Python process of a gang."""
