"""`fewvit.episode_eval`: heads, models and backbones on the same episodes."""
