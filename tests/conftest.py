import pytest

from qfsdp_matrix.cli import main

pytest.register_assert_rewrite("product")


@pytest.fixture
def cli(capsys):
    """Runs a command that starts no ranks, in this process, and returns all that it printed."""

    def call(*arguments, code=0):
        try:
            returned = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            returned = stop.code
        printed = "".join(capsys.readouterr())
        assert returned == code, printed
        return printed

    return call
