"""The manual's generated pages, from their templates, the code and the result files."""
