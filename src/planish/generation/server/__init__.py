"""Serves a Generator through OpenAI's HTTP API."""
