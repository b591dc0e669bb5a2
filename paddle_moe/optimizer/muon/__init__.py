"""Implements Muon, whose step joins each matrix from its shards and ZeRO partitions."""
