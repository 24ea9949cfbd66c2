"""Normalizers on several processes."""
