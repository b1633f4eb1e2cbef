"""`fewvit serve`: an HTTP API and a page. It calls only fewvit's public names."""
