"""General-purpose helpers for arrays, memory, modules, random seeds and files."""
