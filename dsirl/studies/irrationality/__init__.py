"""The experiments of Chan, Critch and Dragan (2021, arXiv:2111.06956), in a setup of our own."""
