"""Exporters to the formats that training code reads. Each holds one part of a run in memory at a time."""
