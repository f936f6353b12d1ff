"""Rewrites a JSON Schema, as any generator writes it, in the few keywords that a grammar enforces.

`constraints` reads it, `cases` multiplies its choices out, and `canonical` writes each case as a
schema of one type. All of it runs in the checker's process, which bounds the time.
"""
