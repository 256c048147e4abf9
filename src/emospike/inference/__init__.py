"""Turn files and live input into predictions and timelines."""
