"""Muon, whose step needs whole matrices wherever their shards lie."""
