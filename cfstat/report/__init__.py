"""The audit as a page, as JSON, and as figures and tables on their own."""
