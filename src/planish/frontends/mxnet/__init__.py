"""Reads symbols and their parameters, without MXNet."""
