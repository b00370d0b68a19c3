"""Looks into runs: profiles, dumps and overflow checks."""
