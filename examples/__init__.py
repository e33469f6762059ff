"""Models and scripts that show the library at work."""
