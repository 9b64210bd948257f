"""The part that runs in test processes. Each of them imports it, so it avoids slow imports."""
