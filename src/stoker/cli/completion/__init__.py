"""Shell completion: a small script for each shell, and the answers that they ask for."""
