"""The report as data, as text and as a web page."""
