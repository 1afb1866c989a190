"""`python -m jaxinterp`."""

from jaxinterp.cli import main

main()
