"""Text, tables, plots and HTML reports built from stored records, and the progress bar."""
