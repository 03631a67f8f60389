"""Reading measurements: SACC files, plain tables, survey descriptions and public data sets."""
