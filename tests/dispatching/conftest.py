import pytest


@pytest.fixture(autouse=True, params=["postgres", "dramatiq"])
def mode(request, clean_environment, monkeypatch):
    """With Redis set, a box starts a relay beside its first dispatcher."""
    if request.param == "dramatiq":
        monkeypatch.setenv("ONCEBOX_REDIS_URL", request.getfixturevalue("redis_server").url)
    return request.param
