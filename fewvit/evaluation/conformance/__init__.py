"""The suite that tests a head against the contract."""

from fewvit.errors import require_torch

require_torch("Checking a head")
