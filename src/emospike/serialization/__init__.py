"""Model files, training records, run directories and format migrations."""
