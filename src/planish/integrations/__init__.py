"""Interfaces of other projects, with planish behind them (private)."""
