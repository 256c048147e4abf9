"""Build models from names, user modules and parameter grids."""
