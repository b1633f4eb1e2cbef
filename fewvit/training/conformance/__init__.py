"""The suite that tests a head against the contract."""
