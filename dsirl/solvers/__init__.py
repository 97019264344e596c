"""Fixed points of backups: batched, stopped by an error bound, and implicitly differentiable."""
