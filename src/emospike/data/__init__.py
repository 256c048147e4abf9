"""Load corpora and media files into a table of samples."""
