"""Every patch of a library, and every use of a name that a library keeps private. Imports nothing of this project.

Each module names the versions that need it. tests/test_compat.py tells when a library has changed under one.
"""
