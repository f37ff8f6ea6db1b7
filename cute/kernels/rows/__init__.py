"""Kernels that go along the last axis of an array, and the transpose. All are tile programs."""
