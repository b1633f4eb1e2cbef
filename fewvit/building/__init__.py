"""From a recipe and photos to a new index."""

from fewvit.errors import require_torch

require_torch("Building an index")
