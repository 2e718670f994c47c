"""The dashboard: one HTML file that holds the history, Plotly and the scripts beside this module."""
