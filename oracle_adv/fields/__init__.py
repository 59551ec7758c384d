"""Random fields, their spectra, and resampling."""
