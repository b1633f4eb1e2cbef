"""One training loop for every head."""

from fewvit.errors import require_torch

require_torch()
