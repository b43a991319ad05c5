"""Scores, intervals, comparisons and tables: numbers, and no drawing."""
