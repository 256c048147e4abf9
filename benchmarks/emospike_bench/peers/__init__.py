"""The same networks in other simulators, each written as its users would, with its best fair settings."""
