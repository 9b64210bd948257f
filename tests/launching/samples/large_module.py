TABLE = b"x" * (80 << 20)
