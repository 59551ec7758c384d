"""The three benchmarks, and the main job."""
