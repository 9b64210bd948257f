import ctypes
import time

time.sleep(0.1)
IMPORTED_BY = ctypes.CDLL(None).getpid()  # past `os`, or no snapshot would hold this module
