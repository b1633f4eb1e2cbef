"""What a head is, how one is found, and how its memory scores queries."""
