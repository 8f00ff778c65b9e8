"""Reading the predictions that other programs, or earlier runs, saved as files."""
