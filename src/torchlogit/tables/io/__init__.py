"""Read files, directories and data frames as tables of raw cells."""
