"""Plotly figures. Plotly reads tags in any text, so names and titles are escaped on the way in."""
