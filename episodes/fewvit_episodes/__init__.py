"""Seeded samplers (labels in, indices out) and fewvit's training recipes."""

from fewvit_episodes.batches import BatchSampler, PairSampler
from fewvit_episodes.sampler import Draw, EpisodeSampler, SamplingError

__all__ = ["BatchSampler", "Draw", "EpisodeSampler", "PairSampler", "SamplingError"]
