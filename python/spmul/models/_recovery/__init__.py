"""Distils a pruned model from its dense original."""
