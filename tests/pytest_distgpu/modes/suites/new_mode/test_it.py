"""
>>> 1
1
"""


def test_it(rank):
    assert rank == 0
