"""One file for each algorithm. They import public names alone, so that users can copy them."""
