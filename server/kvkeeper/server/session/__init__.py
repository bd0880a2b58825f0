"""What lasts as long as an engine's settings: rows, frames, the step queue and workers."""
