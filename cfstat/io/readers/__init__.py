"""Readers for text, spreadsheet and statistical file formats."""
