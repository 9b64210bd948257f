"""A sample that takes `fixed` is wrong without it, and right with it.

Its docstring has the parts of the wrong one's headline. `{first}` and `{then}` are the lines that say so in a comment.
"""

import pytest


@pytest.fixture(params=[False, True], ids=["wrong", "fixed"])
def fixed(request):
    return request.param
