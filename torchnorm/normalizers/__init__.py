"""The normalizers: modules whose buffers hold running statistics."""
