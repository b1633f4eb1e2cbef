"""`python -m fewvit`, which is also how torchrun starts it."""

from fewvit.cli import main

main()
