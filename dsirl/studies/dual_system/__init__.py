"""The experiments of Peysakhovich (2019, arXiv:1811.08549)."""
