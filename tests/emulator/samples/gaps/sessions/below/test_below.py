def test_below():
    """skipped: not emulated: in_conftest"""
