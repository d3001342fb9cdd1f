"""`python -m jaxops` is the `jaxops` command."""

from jaxops.cli._main import launch

if __name__ == "__main__":
    launch()
