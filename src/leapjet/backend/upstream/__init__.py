"""This package holds every private name, message and constant of others that leapjet relies on.

There is one module for each library, and tests/backend/test_upstream.py has a canary for each
entry, which fails when a new version of that library changes it.
"""
