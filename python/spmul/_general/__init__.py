"""General sparse matrices: any pattern and any element type."""
