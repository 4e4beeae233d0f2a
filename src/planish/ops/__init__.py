"""Builders (private): each operator's meaning, written once, free of any framework.

They validate, broadcast and emit primitives, and are the only way into the IR.
"""
