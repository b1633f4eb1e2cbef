"""From held-out images to confidence, "unknown" and shortlists."""
