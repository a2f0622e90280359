import pytest


@pytest.fixture
def chosen(request, place):
    """The bench that the parameter `place` names."""
    return request.getfixturevalue(place)
