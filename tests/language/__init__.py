"""Importing the cases registers them."""

from tests.language import atom_cases, copy_cases, descriptor_cases, number_cases, thread_cases  # noqa: F401
