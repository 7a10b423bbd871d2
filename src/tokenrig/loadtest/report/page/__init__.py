"""The parts of the HTML report. Charts and tables are plain data, which any page can draw."""
