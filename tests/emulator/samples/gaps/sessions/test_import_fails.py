"""error: ZeroDivisionError"""

raise ZeroDivisionError
