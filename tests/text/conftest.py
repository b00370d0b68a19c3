import pytest

from gearline.text import Generator
from tests.text import exports


@pytest.fixture
def opened(tmp_path_factory):
    """Opens the tiny Llama, or another export, with nothing in its cache and one thread. Each is compiled once."""
    generators = []

    def open_one(name="optimum-llama", **options):
        generators.append(Generator(exports.saved(name, tmp_path_factory), threads=1, **options))
        return generators[-1]

    yield open_one
    for generator in generators:
        generator.close()
