import pytest

from fxguard.confine import landlock


@pytest.fixture(autouse=True)
def in_an_empty_folder(project):
    if not landlock.version():
        pytest.skip("this kernel has no Landlock")
