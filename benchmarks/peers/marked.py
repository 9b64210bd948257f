import pytest
from work import COUNT, all_reduce


@pytest.mark.ranks(2)
@pytest.mark.parametrize("number", range(COUNT))
def test_all_reduce(number):
    all_reduce()
